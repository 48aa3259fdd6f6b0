"""A recommender's loop over skewed keys, with the table in host memory and a cache a tenth of its size.

Each step reads a batch's rows, changes them and writes them back, while a second stream prefetches the next batch. The
flushed table must equal that of the same loop in plain PyTorch, which moves each batch's rows to the device and back.
Without a GPU the cache is in the same memory as the table, so it can only add work.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import polygemm
import torch
from timing import DEVICE, race
from torch import Tensor

ROWS, BATCH = (4_000_000, 65_536) if DEVICE == "cuda" else (500_000, 8192)
DIM, WAYS, STEPS, ROUNDS = 64, 32, 20, 3


def train(rows: Tensor) -> Tensor:
    """Stands for a model's step. It is exact, so that both loops must agree to the bit."""
    return rows.add_(1)


def plain_loop(table: Tensor, batches: Tensor) -> None:
    for keys in batches:
        table.index_copy_(0, keys, train(table.index_select(0, keys).to(DEVICE)).cpu())


def cached_loop(cache: polygemm.EmbeddingCache, batches: Tensor, second_stream: Any) -> None:
    cache.prefetch(batches[0])
    for keys, following in zip(batches, [*batches[1:], None], strict=True):
        rows = cache.gather(keys)
        if following is not None:
            with second_stream:
                cache.prefetch(following)
        cache.update(keys, train(rows))
    cache.flush()


def main() -> None:
    torch.manual_seed(0)
    # Zipf's law, over rows in a random order. Each round has keys of its own, and one more round warms up.
    ranks = (ROWS ** torch.rand(ROUNDS + 1, STEPS, BATCH, dtype=torch.float64) - 1).long()
    rounds = torch.randperm(ROWS)[ranks]
    on_host, on_device = iter(rounds), iter(rounds.to(DEVICE))
    expected = torch.randint(100, (ROWS, DIM), dtype=torch.float32)
    table = expected.pin_memory() if DEVICE == "cuda" else expected.clone()

    cache = polygemm.EmbeddingCache(table, sets=ROWS // 10 // WAYS, ways=WAYS, device=DEVICE)
    second_stream = torch.cuda.Stream() if DEVICE == "cuda" else contextlib.nullcontext()
    loops: dict[str, Callable[[], None]] = {
        "PyTorch": lambda: plain_loop(expected, next(on_host)),
        "polygemm": lambda: cached_loop(cache, next(on_device), second_stream),
    }
    for loop in loops.values():
        loop()
    print(f"{STEPS} steps of {BATCH} keys and a flush, on {DEVICE}")
    race(loops, ROUNDS)
    assert torch.equal(table, expected), "the flushed table differs from PyTorch's"
    print(f"the flushed table is right: {cache.stats()}")


if __name__ == "__main__":
    main()
