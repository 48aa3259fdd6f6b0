"""CacheLookup, usable inside `torch.compile`."""

import torch
from torch import Tensor

from .. import _native


@torch.library.custom_op("polygemm::cache_lookup", mutates_args=())
def cache_lookup(keys: Tensor, tags: Tensor, invalid_index: int = -1) -> Tensor:
    """`polygemm.cache_lookup` without `out`, `misses` and `limit`, as a registered op."""
    return _native.cache_lookup(keys, tags, invalid_index)


@cache_lookup.register_fake
def _describe(keys: Tensor, tags: Tensor, invalid_index: int = -1) -> Tensor:
    return keys.new_empty(keys.shape, dtype=torch.int32)
