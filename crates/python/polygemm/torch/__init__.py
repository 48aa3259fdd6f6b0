"""polygemm inside PyTorch: ops that work with autograd and `torch.compile`, and a block-sparse linear layer."""

from ._dense import gemm
from ._lookup import cache_lookup
from ._sparse import BlockSparseLinear, bsr_addmm, sparsify

__all__ = ["BlockSparseLinear", "bsr_addmm", "cache_lookup", "gemm", "sparsify"]
