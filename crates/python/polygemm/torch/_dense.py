"""Gemm and BatchedGemm, with gradients."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._common import is_traced, needs_gradient, result_type

ACTIVATION_GRADIENTS = {
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
    "gelu": lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": lambda grad, x: grad * torch.sigmoid(x) * (1 + x * (1 - torch.sigmoid(x))),
}


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    input: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    left_alpha: Tensor | None = None,
    right_alpha: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
) -> Tensor:
    """`polygemm.gemm`, with a gradient for every tensor, and usable inside `torch.compile`."""
    # The dispatcher costs more than a small product does, so it is used only where it is needed.
    registered = is_traced(a) or needs_gradient(a, b, input, left_alpha, right_alpha)
    return (_op if registered else _run)(a, b, input, left_alpha, right_alpha, alpha, beta, activation, out_dtype, tf32)


def _run(
    a: Tensor,
    b: Tensor,
    input: Tensor | None,
    left: Tensor | None,
    right: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
    tf32: bool,
) -> Tensor:
    return _native.gemm(
        a,
        b,
        input=input,
        alpha=alpha,
        beta=beta,
        left_alpha=left,
        right_alpha=right,
        activation=activation,
        out_dtype=out_dtype,
        tf32=tf32,
    )


_op = torch.library.custom_op("polygemm::gemm", _run, mutates_args=())


@_op.register_fake
def _describe(
    a: Tensor, b: Tensor, input: Tensor | None, left: Tensor | None, right: Tensor | None, *rest: Any
) -> Tensor:
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.new_empty(shape, dtype=result_type(a, input, right if left is None else left, rest[3]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = (*inputs[5:8], inputs[9])


def _spread(scales: Tensor | None, grad: Tensor, axis: int) -> Any:
    """Scales in a shape that broadcasts along one axis of the output, or 1 if there are none."""
    if scales is None:
        return 1
    is_vector = 0 < scales.ndim < grad.ndim and scales.shape[-1] == grad.shape[axis]
    return scales.unsqueeze(-3 - axis) if is_vector else scales


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, input, left, right), (alpha, beta, activation, tf32) = ctx.saved_tensors, ctx.settings
    wanted, grads = ctx.needs_input_grad, dict[int, Tensor]()
    activation_gradient = ACTIVATION_GRADIENTS.get((activation or "").lower())
    if activation_gradient:
        # The forward pass fused the activation, so its argument is computed again.
        grad = activation_gradient(grad, _op(a, b, input, left, right, alpha, beta, None, grad.dtype, tf32))

    def product(x: Tensor, y: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return _op(x, y, None, None, None, alpha, 0.0, None, dtype, tf32)

    rows, cols = _spread(left, grad, -2), _spread(right, grad, -1)
    if wanted[0] or wanted[1]:
        scaled = (grad if left is None and right is None else grad * rows * cols).to(a.dtype)
        if wanted[0]:
            grads[0] = product(scaled, b.mT).sum_to_size(a.shape)
        if wanted[1]:
            grads[1] = product(a.mT, scaled).sum_to_size(b.shape)
    if wanted[2]:
        grads[2] = (grad * beta).sum_to_size(input.shape)
    if wanted[3] or wanted[4]:
        weighted = grad * product(a, b, grad.dtype)
        if wanted[3]:
            grads[3] = (weighted * cols).sum_to_size(rows.shape).reshape(left.shape)
        if wanted[4]:
            grads[4] = (weighted * rows).sum_to_size(cols.shape).reshape(right.shape)
    return tuple(grads.get(index) for index in range(len(wanted)))


_op.register_autograd(_backward, setup_context=_remember)
