"""Seeded differential tests of the products against NumPy, SciPy and PyTorch."""

import copy
import pickle
import random

import ml_dtypes
import numpy as np
import polygemm
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def integers(shape, dtype, device, draw=None):
    """Small integers, so that sums are exact, in a layout that `draw` picks."""
    layout = draw.choice(["packed", "transposed", "gaps"]) if draw and len(shape) > 1 else "packed"
    if layout == "transposed":
        return integers((*shape[:-2], shape[-1], shape[-2]), dtype, device).mT
    if layout == "gaps":
        return integers((*shape[:-1], 2 * shape[-1] + 1), dtype, device)[..., 1::2]
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def random_epilogue(draw, shape, dtype, device):
    options = {
        "alpha": draw.choice([1, 0.5, -2]),
        "beta": draw.choice([1, 2]),
        "activation": draw.choice([*ACTIVATIONS]),
    }
    for name, sizes in [
        ("input", draw.choice([shape, shape[-1:]])),
        ("left_alpha", shape[:-1]),
        ("right_alpha", shape[-1:]),
    ]:
        options[name] = integers(sizes, dtype, device, draw) if draw.random() < 0.5 else None
    return options


def check(result, product, dtype, *, alpha, beta, activation, input, left_alpha, right_alpha):
    x = alpha * product
    x = x if left_alpha is None else x * left_alpha.double()[..., None]
    x = x if right_alpha is None else x * right_alpha.double()
    x = x if input is None else x + beta * input.double()
    exact = activation in (None, "relu")
    torch.testing.assert_close(
        result, ACTIVATIONS[activation](x).to(dtype), **({"rtol": 0, "atol": 0} if exact else {})
    )


@pytest.mark.parametrize("seed", range(24))
def test_gemm_matches_pytorch(device, seed):
    draw, dtype = random.Random(seed), FLOATS[seed % 4]
    m, n, k = (draw.choice([1, 7, 32, 65, 136]) for _ in range(3))
    batch_a, batch_b = draw.choice([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 1))])
    a, b = integers((*batch_a, m, k), dtype, device, draw), integers((*batch_b, k, n), dtype, device, draw)
    product = a.double() @ b.double()
    options = random_epilogue(draw, product.shape, dtype, device)
    out = integers(product.shape, dtype, device, draw).fill_(float("nan")) if seed % 3 else None
    result = polygemm.gemm(a, b, out=out, **options)
    assert out is None or result is out
    check(result, product, dtype, **options)


@pytest.mark.parametrize("seed", range(16))
def test_bsr_addmm_matches_pytorch(device, seed):
    draw, dtype = random.Random(seed), FLOATS[seed % 4]
    block = draw.choice([(2, 3), (16, 16), (32, 64), (64, 64)])
    mask = (torch.rand(4, 5, device=device) < 0.5).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    weight = integers(mask.shape, dtype, device) * mask
    bsr = polygemm.Bsr.from_dense(weight, block) if seed % 3 else polygemm.Bsr.from_torch(weight.to_sparse_bsr(block))
    assert torch.equal(bsr.to_dense(), weight)
    dense = integers((*draw.choice([(), (2,)]), weight.shape[1], draw.choice([1, 40, 197])), dtype, device, draw)
    product = weight.double() @ dense.double()
    options = random_epilogue(draw, product.shape, dtype, device)
    rest = {name: value for name, value in options.items() if name != "input"}
    check(polygemm.bsr_addmm(options["input"], bsr, dense, **rest), product, dtype, **options)


def test_output_types(device):
    a, b = integers((8, 32), torch.int8, device), integers((32, 16), torch.int8, device)
    product, scales = a.double() @ b.double(), torch.full((8,), 0.5, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(polygemm.gemm(a, b), product.int())
    torch.testing.assert_close(polygemm.gemm(a, b, left_alpha=scales), (product / 2).bfloat16())
    torch.testing.assert_close(polygemm.gemm(a.half(), b.half(), out_dtype=torch.float32), product.float())


def test_the_blas_form_and_zero_scalars(device):
    a, c = integers((5, 5), torch.float32, device), integers((5, 5), torch.float32, device)
    expected, nan = a @ a + 2 * c, torch.full_like(a, float("nan"))
    assert torch.equal(polygemm.gemm(a, a, input=c, beta=2, out=c), expected)
    assert torch.equal(polygemm.gemm(a, a, input=nan, beta=0), a @ a)
    assert torch.equal(polygemm.gemm(nan, nan, input=a, alpha=0), a)
    assert torch.equal(polygemm.gemm(a[:, :0], a[:0]), torch.zeros_like(a))
    assert polygemm.gemm(a[:0], a).shape == (0, 5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_with_negative_and_zero_strides(dtype):
    rng = np.random.default_rng(0)
    a = rng.integers(-3, 4, (2, 9, 14)).astype(dtype)[::-1, ::-1, ::-2]
    b = np.broadcast_to(rng.integers(-3, 4, (7, 1)).astype(dtype), (7, 5))
    result = polygemm.gemm(a, b)
    assert type(result) is np.ndarray and result.dtype == dtype
    np.testing.assert_array_equal(result.astype(float), a.astype(float) @ b.astype(float))


def test_bsr_matches_scipy():
    rng = np.random.default_rng(0)
    values = rng.integers(-3, 4, (5, 2, 3)).astype(np.float32)
    # Unsorted and repeated columns, and an empty row.
    matrix = scipy.sparse.bsr_array((values, [2, 0, 2, 1, 1], [0, 3, 3, 5]), shape=(6, 9))
    bsr, dense = polygemm.Bsr.from_scipy(matrix), rng.integers(-3, 4, (9, 4)).astype(np.float32)
    for same in (
        bsr,
        copy.deepcopy(bsr),
        pickle.loads(pickle.dumps(bsr)),
        polygemm.Bsr.from_dense(matrix.toarray(), 3),
    ):
        np.testing.assert_array_equal(polygemm.bsr_addmm(None, same, dense), matrix @ dense)
        np.testing.assert_array_equal(same.to_dense(), matrix.toarray())


@pytest.mark.parametrize("dtype", FLOATS)
def test_from_dense_keeps_exactly_the_blocks_that_are_not_zero(dtype, device):
    dense = torch.zeros(2, 10, dtype=dtype)
    dense[1, 1::2] = torch.tensor([-0.0, torch.nan, 0.25, torch.finfo(dtype).tiny / 2, -torch.inf], dtype=torch.float64)
    assert polygemm.Bsr.from_dense(dense.to(device), 2).col == [1, 2, 3, 4]


def test_bsr_values_are_shared_and_replaceable():
    values, x = np.ones((1, 2, 2)), np.ones((2, 1))
    bsr = polygemm.Bsr(np.array([1, 9, 0], np.int32)[::-2], np.array([0]), values, (2, 2))
    values *= 2
    assert polygemm.bsr_addmm(None, bsr, x).tolist() == [[4], [4]]
    bsr.values = values * 2
    assert polygemm.bsr_addmm(None, bsr, x).tolist() == [[8], [8]]
    assert polygemm.bsr_addmm(None, polygemm.Bsr.from_dense(values[0] * 0, 2), x).tolist() == [[0], [0]]


def test_jax_arrays_come_back_as_jax_arrays():
    jax = pytest.importorskip("jax")
    a = jax.numpy.arange(12.0, dtype="bfloat16").reshape(3, 4)
    first, second = polygemm.gemm(a, a.T), polygemm.gemm(a, a.T, alpha=2)
    assert isinstance(first, jax.Array) and first.device == a.device
    assert (first == a @ a.T).all() and (second == 2 * first).all()
    assert not jax.numpy.zeros(first.shape, first.dtype).any()
    # On a GPU, an empty array holds whatever its memory last did.
    if a.device.platform == "cpu":
        assert not jax.numpy.empty(first.shape, first.dtype).any()
    assert (polygemm.Bsr.from_dense(a, (1, 2)).to_dense() == a).all()
    with pytest.raises(ValueError, match="`out` is read-only"):
        polygemm.gemm(a, a.T, out=first)
