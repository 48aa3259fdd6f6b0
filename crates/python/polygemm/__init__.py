"""Gemm, block-sparse products and embedding caches on the CPU and on GPUs, for any array that supports DLPack.

The arrays' device picks the back end, nothing is copied, and work is queued on the caller's current stream.
"""

from ._bsr import Bsr
from ._native import EmbeddingCache, __version__, bsr_addmm, cache_lookup, gemm

__all__ = ["Bsr", "EmbeddingCache", "__version__", "bsr_addmm", "cache_lookup", "gemm"]
