"""Times polygemm's lookups and embedding cache beside FBGEMM's, in turn, on one NVIDIA GPU.

It needs PyTorch and `fbgemm_gpu_tbe_cache.so` from the fbgemm-gpu wheel, which loads by itself.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import polygemm
import torch
from polygemm._native import read_workload

Work = Callable[[], object]
WAYS, DIM, BATCH = 32, 128, 500_000
# Table rows, sets, keys of a batch, elements of a row and their type. The first is FBGEMM's own benchmark's cache.
STEPS = [
    (50_000_000, 312_500, BATCH, DIM, torch.float16),
    (2_000_000, 4099, 8192, 64, torch.float32),
    (10_000_000, 20_000, 200_000, 20, torch.float16),
    (5_000_000, 30_000, 65_536, 512, torch.float32),
    (100_000_000, 500_000, 4_000_000, 32, torch.float16),
]


def micros(work: Work) -> float:
    """The device's time from before `work` to after it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1e3)


def race(contenders: Sequence[Callable[[Any], object]], batches: Sequence[Any]) -> list[float]:
    """Each contender's median time for one batch, from graphs that take all batches and are replayed in turn."""
    graphs = []
    for contender in contenders:
        contender(batches[0])
        # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than the race.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            for batch in batches:
                contender(batch)
            graph.capture_end()
        graphs.append(graph)
    rounds = [[micros(graph.replay) / len(batches) for graph in graphs] for _ in range(9)]
    return [statistics.median(times) for times in zip(*rounds[2:], strict=True)]


def draw(distribution: str, limit: int, count: int) -> Any:
    """Numbers below `limit`: uniform, or by Zipf's law with exponent 1."""
    shares = torch.rand(count, dtype=torch.float64)
    return (limit**shares - 1 if distribution == "zipf" else limit * shares).long().clamp(max=limit - 1)


def lookup_operands(row: dict[str, str]) -> tuple[polygemm.EmbeddingCache, list[Any]]:
    """A cache that holds even keys, and eight batches of keys, for one row of a workload."""
    sets, count, fill = int(row["sets"]), int(row["queries"]), float(row["fill"])
    ways = int(row.get("ways", WAYS))
    # Sets fill unevenly, so it takes more keys than ways to fill them all.
    offered = int(sets * ways * (1.5 if fill == 1 else fill))
    cache = polygemm.EmbeddingCache(torch.zeros(2 * offered, 1, dtype=torch.float16), sets, ways)
    for keys in torch.arange(0, 2 * offered, 2).split(1 << 23):
        cache.prefetch(keys)
    tags = cache.export_tags()
    resident = tags[tags >= 0]
    resident, batches = resident[torch.randperm(len(resident))], []
    for _ in range(8):
        keys = resident[draw(row.get("distribution", "uniform"), len(resident), count)] + (
            torch.rand(count) >= float(row["hit_rate"])
        )
        keys[: int(count * float(row.get("invalid_rate", 0)))] = -1
        batches.append(keys.int() if row.get("key_type") == "i32" else keys)
    return cache, batches


def lookup_times(row: dict[str, str]) -> list[float]:
    """FBGEMM's time, ours on its tags, and ours through the cache."""
    cache, batches = lookup_operands(row)
    tags, out = cache.export_tags(), torch.empty_like(batches[0], dtype=torch.int32)

    def theirs(keys: Any) -> Any:
        if tags.shape[1] == 1:
            return torch.ops.fbgemm.direct_mapped_lxu_cache_lookup(keys, tags, -1, False, None)
        assert tags.shape[1] == WAYS, f"FBGEMM serves only 1 or {WAYS} ways"
        return torch.ops.fbgemm.lxu_cache_lookup(keys, tags, -1, False, None, None, out)

    ours = [functools.partial(polygemm.cache_lookup, tags=tags, out=out), functools.partial(cache.lookup, out=out)]
    # With one way, FBGEMM leaves the results of skipped keys unwritten.
    expected = torch.where(batches[0] < 0, -1, theirs(batches[0]))
    for contender in ours:
        out.fill_(-2)
        contender(batches[0])
        assert torch.equal(out, expected), f"a lookup differs from FBGEMM's for {row}"
    return race([theirs, *ours], batches)


def lookups(workload: Path) -> None:
    print(f"{'lookup, us':52} {'FBGEMM':>8} {'on its tags':>16} {'EmbeddingCache':>16}")
    ratios = []
    for row in read_workload(workload):
        peer, *ours = lookup_times(row)
        ratios.append([peer / time for time in ours])
        print(f"{','.join(row.values()):52} {peer:8.1f}", *(f"{time:9.1f} {peer / time:5.1f}x" for time in ours))
    print(
        f"{'geometric mean':61}", *(f"{statistics.geometric_mean(each):15.2f}x" for each in zip(*ratios, strict=True))
    )


def fbgemm_step(table: Any, sets: int) -> Callable[[Any, int], object]:
    """FBGEMM's LRU populate and lookup, on a cache of its own."""
    total, dim = table.shape
    layout = (torch.tensor([0, total]), total, torch.zeros(total, dtype=torch.int32), torch.tensor([0]))
    widths, rows = torch.tensor([0, dim], dtype=torch.int32), table.new_zeros(sets * WAYS, dim)
    tags, stamps = torch.full((sets, WAYS), -1), torch.zeros(sets, WAYS, dtype=torch.int64)

    def step(keys: Any, index: int) -> object:
        torch.ops.fbgemm.lru_cache_populate(table.view(-1), *layout, widths, keys, tags, rows, index + 2, stamps, False)
        return torch.ops.fbgemm.lxu_cache_lookup(keys, tags, total)

    return step


def our_step(cache: polygemm.EmbeddingCache, keys: Any) -> object:
    cache.prefetch(keys)
    return cache.lookup(keys)


def steps(table: Any, sets: int, batch: int) -> None:
    """Prefetch plus lookup once the caches are full. FBGEMM writes every victim back, dirty or not."""
    for distribution in ("uniform", "zipf"):
        theirs, samples = fbgemm_step(table, sets), []
        # No row ever changes its value, so the three caches can share one table.
        clean, dirty = polygemm.EmbeddingCache(table, sets), polygemm.EmbeddingCache(table, sets)
        for index in range(10 * sets * WAYS // batch):
            keys = draw(distribution, len(table), batch)
            works = [
                functools.partial(theirs, keys, index),
                *(functools.partial(our_step, c, keys) for c in (clean, dirty)),
            ]
            samples.append([micros(work) for work in works])
            dirty.update(keys, table[keys])
        assert all(torch.equal(cache.gather(keys), table[keys]) for cache in (clean, dirty))
        peer, *ours = (statistics.median(times) for times in zip(*samples[len(samples) * 3 // 4 :], strict=True))
        print(f"  step, {distribution:18} {peer:8.0f}", *(f"{time:9.0f} {peer / time:5.1f}x" for time in ours))


def ordered_copy(table: Any, values: Any, keys: Any) -> None:
    """PyTorch's way to `update`'s result. Otherwise the row of a repeated key is any mixture of its values."""
    torch.use_deterministic_algorithms(True)
    table.index_copy_(0, keys, values)
    torch.use_deterministic_algorithms(False)


def rows(table: Any, sets: int, batch: int) -> None:
    """The steps that move resident rows, beside PyTorch's on the table itself."""
    cache, offsets = polygemm.EmbeddingCache(table, sets), torch.arange(0, batch + 1, 20)
    batches = [draw("uniform", len(table), int(offsets[-1])) for _ in range(2)]
    for keys in batches:
        cache.prefetch(keys)
    values = table[batches[0]]
    bag = functools.partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    pairs: dict[str, list[Callable[[Any], object]]] = {
        "gather": [lambda keys: table.index_select(0, keys), cache.gather],
        "pool, 20 keys a bag": [lambda keys: bag(keys, table, offsets), lambda keys: cache.pool(keys, offsets)],
        "update": [lambda keys: table.index_copy_(0, keys, values), lambda keys: cache.update(keys, values)],
        "update, the last wins": [
            functools.partial(ordered_copy, table, values),
            lambda keys: cache.update(keys, values),
        ],
    }
    for name, contenders in pairs.items():
        peer, ours = race(contenders, batches * 2)
        print(f"  {name:24} {peer:8.1f} {ours:9.1f} {peer / ours:5.1f}x")


def cycles() -> None:
    print("\nA step is a prefetch and a lookup, beside FBGEMM's. The rest is beside PyTorch's on the table itself.")
    print(f"{'us':26} {'peer':>8} {'polygemm':>16} {'with dirty rows':>16}")
    for total, sets, batch, dim, dtype in STEPS:
        print(f"{batch} keys, {sets} sets, {total} rows of {dim} {dtype}")
        table = torch.empty(total, dim, dtype=dtype).normal_()
        steps(table, sets, batch)
        rows(table, sets, batch)


def host_table() -> None:
    """Rows a second with the table in pinned memory, and how much of that time other work can hide."""
    table = torch.empty(1 << 23, DIM, dtype=torch.float16, device="cpu", pin_memory=True)
    cache, values = polygemm.EmbeddingCache(table, 52_000), torch.randn(BATCH, DIM, dtype=torch.float16)
    copy = functools.partial(values.copy_, table[:BATCH], non_blocking=True)
    print("\ntable in host memory, million rows a second")
    print(f"one contiguous copy {BATCH / min(micros(copy) for _ in range(3)):8.1f}")
    for state in ("clean", "dirty"):
        rates = []
        for _ in range(24):
            keys, loaded = draw("uniform", len(table), BATCH), cache.stats()["loads"]
            time = micros(functools.partial(cache.prefetch, keys))
            rates.append((cache.stats()["loads"] - loaded) / time)
            if state == "dirty":
                cache.update(keys, values)
        print(f"{state} victims       {statistics.median(rates[12:]):8.1f}")

    layer, main = torch.randn(4096, 4096, dtype=torch.float16), torch.cuda.current_stream()

    def step(keys: Any, stream: Any, products: int) -> None:
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            cache.prefetch(keys)
        for _ in range(products):
            layer @ layer
        main.wait_stream(stream)

    cache.flush()
    for name, stream, products in [("alone", main, 0), ("then", main, 16), ("beside", torch.cuda.Stream(), 16)]:
        batches = [draw("uniform", len(table), BATCH) for _ in range(7)]
        times = [micros(functools.partial(step, keys, stream, products)) for keys in batches]
        print(f"a prefetch {name}{' 16 products' * bool(products)}: {statistics.median(times):.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="fbgemm_gpu_tbe_cache.so")
    parser.add_argument("--workload", type=Path, default=Path(__file__).parent / "workloads/lookup.csv")
    parser.add_argument("--only", choices=["lookups", "cycles", "host"], help="run one part")
    arguments = parser.parse_args()
    torch.ops.load_library(arguments.library)
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    parts: dict[str, Work] = {"lookups": lambda: lookups(arguments.workload), "cycles": cycles, "host": host_table}
    for part in [parts[arguments.only]] if arguments.only else parts.values():
        part()


if __name__ == "__main__":
    main()
