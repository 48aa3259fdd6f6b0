"""Bad input raises TypeError or ValueError with the argument's name, and the next call works."""

import numpy as np
import pytest
import torch
from polygemm import Bsr, bsr_addmm, cache_lookup, gemm

A = np.ones((4, 4), np.float32)
VALUES = np.ones((2, 2, 2), np.float32)
KEYS, TAGS = np.arange(4), np.full((4, 2), -1)
CASES = [
    (TypeError, "`a`", lambda: gemm([[1.0]], A)),
    (TypeError, "`b`", lambda: gemm(A, A.astype(np.float64))),
    (TypeError, "`a`.*complex64", lambda: gemm(A.astype(np.complex64), A)),
    (TypeError, "`a`", lambda: gemm(A.astype(np.int64), A.astype(np.int64))),
    (TypeError, "`a`", lambda: gemm(A.astype(">f4"), A)),
    (TypeError, "`a`", lambda: gemm(torch.eye(4).to_sparse(), A)),
    (TypeError, "`a`", lambda: gemm(torch.empty(4, 4, device="meta"), A)),
    (TypeError, "`input`", lambda: gemm(A, A, input=A.astype(np.float16))),
    (TypeError, "`out`", lambda: gemm(A, A, out=A.astype(np.float64))),
    (TypeError, "`out_dtype`", lambda: gemm(A, A, out_dtype="uint8")),
    (TypeError, "alpha", lambda: gemm(A, A, alpha="one")),
    (ValueError, "`b`", lambda: gemm(A, A[:3])),
    (ValueError, "`b`", lambda: gemm(A, A[0])),
    (ValueError, "`b`", lambda: gemm(np.stack([A] * 2), np.stack([A] * 3))),
    (ValueError, "`a`", lambda: gemm(A[None, None, None], A)),
    (ValueError, "`a`", lambda: gemm(np.frombuffer(bytes(65), np.float32, offset=1).reshape(4, 4), A)),
    (ValueError, "`out`", lambda: gemm(A, A, out=np.stack([A, A]))),
    (ValueError, "`out` is read-only", lambda: gemm(A, A, out=np.broadcast_to(A.copy(), A.shape))),
    (ValueError, "`out` overlaps `b`", lambda: gemm(A.copy(), A, out=A.T)),
    (ValueError, "`out` overlaps itself", lambda: gemm(A, A, out=torch.ones(4).expand(4, 4))),
    (ValueError, "`out` overlaps `input`", lambda: gemm(A, A, input=(out := A.copy()).T, out=out)),
    (ValueError, "`input`", lambda: gemm(A, A, input=A[:3])),
    (ValueError, "`left_alpha`", lambda: gemm(A, A, left_alpha=A[0, :3])),
    (ValueError, "`activation`", lambda: gemm(A, A, activation="tanh")),
    (ValueError, "`alpha`", lambda: gemm(A.astype(np.int8), A.astype(np.int8), alpha=0.5)),
    (ValueError, "`b` requires a gradient", lambda: gemm(A, torch.ones(4, 4, requires_grad=True))),
    (ValueError, "`a` is a lazily negated", lambda: gemm(torch.ones(4, 4, dtype=torch.cfloat).conj().imag, A)),
    (ValueError, r"`col\[1\]`", lambda: Bsr([0, 0, 2], [0, 2], VALUES, (4, 4))),
    (ValueError, r"`crow\[2\]`", lambda: Bsr([0, 2, 1], [0, 1], VALUES, (4, 4))),
    (ValueError, "`values`", lambda: Bsr([0, 0, 1], [0], VALUES, (4, 4))),
    (ValueError, "`shape`", lambda: Bsr([0, 0, 2], [0, 1], VALUES, (4, -4))),
    (ValueError, "`shape`", lambda: Bsr([0, 0, 2], [0, 1], VALUES, (4, 5))),
    (TypeError, "`crow`", lambda: Bsr(A[0, :3], [0, 1], VALUES, (4, 4))),
    (ValueError, "`dense`", lambda: Bsr.from_dense(A, 3)),
    (TypeError, "`bsr`", lambda: bsr_addmm(None, A, A)),
    (ValueError, "`dense`", lambda: bsr_addmm(None, Bsr.from_dense(A, 2), A[:2])),
    (TypeError, "`keys`", lambda: cache_lookup(A[0], TAGS)),
    (ValueError, "`keys`", lambda: cache_lookup(TAGS, TAGS)),
    (ValueError, "`tags`", lambda: cache_lookup(KEYS, TAGS[:0])),
    (ValueError, "`tags`", lambda: cache_lookup(KEYS, np.full((1, 129), -1))),
]


@pytest.mark.parametrize(("kind", "text", "call"), CASES)
def test_is_refused_by_name(kind, text, call):
    with pytest.raises(kind, match=text):
        call()
    assert (A == 1).all() and (gemm(A, A) == 4).all()


def test_disjoint_columns_of_one_array_are_accepted():
    both = np.ones((4, 8), np.float32)
    gemm(both[:, :4], A, out=both[:, 4:])
    assert both.tolist() == [[1] * 4 + [4] * 4] * 4
