"""Block-sparse products and layers, for inference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._bsr import MATRICES, Bsr
from ._common import is_traced, needs_gradient, result_type


def bsr_addmm(
    input: Tensor | None,
    bsr: Bsr,
    dense: Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    left_alpha: Tensor | None = None,
    right_alpha: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`polygemm.bsr_addmm`, without `out` and `tf32`, usable inside `torch.compile`. It has no gradient."""
    tensors = (input, bsr._values, dense, left_alpha, right_alpha)
    return _dispatch(*tensors, bsr._key, bsr._rows, False, alpha, beta, activation, out_dtype)


def _dispatch(*arguments: Any) -> Tensor:
    if needs_gradient(*arguments[:5]):
        raise ValueError("a block-sparse product has no gradient, but a tensor requires one: use torch.no_grad()")
    return (_op if is_traced(arguments[2]) else _run)(*arguments)


def _describe(
    input: Tensor | None,
    values: Tensor,
    dense: Tensor,
    left: Tensor | None,
    right: Tensor | None,
    key: int,
    rows: int,
    by_columns: bool,
    *rest: Any,
) -> Tensor:
    dtype = result_type(dense, input, right if left is None else left, rest[-1])
    if by_columns:
        return dense.new_empty((dense.shape[-1], rows), dtype=dtype).mT
    return dense.new_empty((*dense.shape[:-2], rows, dense.shape[-1]), dtype=dtype)


def _run(
    input: Tensor | None,
    values: Tensor,
    dense: Tensor,
    left: Tensor | None,
    right: Tensor | None,
    key: int,
    rows: int,
    by_columns: bool,
    alpha: float,
    beta: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return _native.bsr_addmm(
        input,
        MATRICES[key]._with_values(values),
        dense,
        alpha=alpha,
        beta=beta,
        left_alpha=left,
        right_alpha=right,
        activation=activation,
        out=_describe(input, values, dense, left, right, key, rows, by_columns, out_dtype),
    )


_op = torch.library.custom_op("polygemm::bsr_addmm", _run, mutates_args=())
_op.register_fake(_describe)


class BlockSparseLinear(nn.Module):
    """`activation(x @ weight.T + bias)` for inference, in one kernel, where `weight` is a `Bsr` of PyTorch tensors."""

    values: Tensor
    bias: Tensor | None

    def __init__(self, weight: Bsr, bias: Tensor | None = None, activation: str | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.activation = activation
        self.register_buffer("crow", torch.tensor(weight.crow, dtype=torch.int32, device=weight.values.device))
        self.register_buffer("col", torch.tensor(weight.col, dtype=torch.int32, device=weight.values.device))
        self.register_buffer("values", weight.values.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self._adopt(weight)

    @classmethod
    def from_linear(cls, linear: nn.Linear, block: int | tuple[int, int] = 64) -> BlockSparseLinear:
        """The layer that keeps the blocks of a linear layer's weight that hold anything but zeros."""
        return cls(Bsr.from_dense(linear.weight.detach(), block), linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Applies the layer to the last axis of `x`."""
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"`x` has shape {tuple(x.shape)}, but its last axis must have length {self.in_features}")
        tensors = (None if self.bias is None else self.bias[:, None], self.values, x.reshape(-1, self.in_features).mT)
        out = _dispatch(*tensors, None, None, self._key, self.out_features, True, 1.0, 1.0, self.activation, None)
        return out.mT.reshape(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        blocks, rows, cols = self.values.shape
        return f"in_features={self.in_features}, out_features={self.out_features}, {blocks} blocks of {rows}x{cols}"

    def _adopt(self, weight: Bsr | None = None) -> None:
        """Validates the indices again, after they or the device may have changed."""
        self._weight = weight or Bsr(self.crow, self.col, self.values, (self.out_features, self.in_features))
        self._key = self._weight._key

    def _apply(self, *arguments: Any, **options: Any) -> BlockSparseLinear:
        before = self.values
        super()._apply(*arguments, **options)
        if self.values is not before:
            self._adopt()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._adopt()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(self._weight)


def sparsify(model: nn.Module, block: int | tuple[int, int] = 64, min_sparsity: float = 0.5) -> list[str]:
    """Swaps a `BlockSparseLinear` in for each `nn.Linear` of a pruned model, and returns their names.

    A layer is swapped if its weight is a whole number of blocks, and at least `min_sparsity` of them are all zeros.
    """
    rows, cols = (block, block) if isinstance(block, int) else block
    swapped = []
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        parent, _, attribute = name.rpartition(".")
        # A subclass may compute something else, and PyTorch's own encoder layer reads its children's weights.
        if (
            not name
            or type(layer) is not nn.Linear
            or isinstance(model.get_submodule(parent), nn.TransformerEncoderLayer)
        ):
            continue
        if layer.out_features % rows or layer.in_features % cols:
            continue
        sparse = BlockSparseLinear.from_linear(layer, block)
        if sparse.values.numel() <= (1 - min_sparsity) * layer.weight.numel():
            setattr(model.get_submodule(parent), attribute, sparse)
            swapped.append(name)
    return swapped
