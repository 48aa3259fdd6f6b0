"""What the registered ops share."""

import torch
from torch import Tensor


def result_type(source: Tensor, input: Tensor | None, scales: Tensor | None, asked: torch.dtype | None) -> torch.dtype:
    """The type of a product's result, by the rule of `polygemm.gemm`. A compiler needs it without running the op."""
    if asked is not None:
        return asked
    if input is not None:
        return input.dtype
    if source.dtype == torch.int8:
        return torch.int32 if scales is None else scales.dtype
    return source.dtype


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an op on these tensors."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_traced(tensor: Tensor) -> bool:
    """Whether something is recording ops, and would miss a call that goes around the dispatcher."""
    return bool(torch.compiler.is_compiling() or type(tensor) is not Tensor or torch.jit.is_tracing())
