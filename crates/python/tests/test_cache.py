"""EmbeddingCache, against a plain array."""

import gc
import itertools
import threading

import numpy as np
import polygemm
import pytest
import torch
from conftest import needs_gpu


def integers(*shape, device, dtype=torch.float32):
    return torch.randint(-9, 10, shape, device=device).to(dtype)


def overwrite(plain, keys, rows):
    last = {key: position for position, key in enumerate(keys.tolist()) if key >= 0}
    plain[list(last)] = rows[list(last.values())]


def rows_of(plain, keys):
    return plain[keys.long().clamp(min=0)] * (keys >= 0)[:, None]


@pytest.mark.parametrize("policy", ["lru", "LFU"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_no_update_is_lost(device, policy, dtype):
    table = integers(3000, 24, device=device, dtype=dtype)
    plain, cache = table.clone(), polygemm.EmbeddingCache(table, 16, policy=policy)
    for step in range(12):
        keys = torch.randint(-20, 3000, (150,), device=device, dtype=[torch.int32, torch.int64][step % 2])
        cache.prefetch(keys)
        assert torch.equal(cache.gather(keys), rows_of(plain, keys))
        assert torch.equal(cache.lookup(keys), polygemm.cache_lookup(keys, cache.export_tags()))
        rows = integers(24, 150, device=device, dtype=dtype).T
        cache.update(keys, rows)
        overwrite(plain, keys, rows)
    assert not torch.equal(table, plain)
    assert cache.stats()["write_backs"] > 0
    cache.flush()
    assert torch.equal(table, plain)


def test_numpy_and_writing_back_on_deletion():
    table = np.zeros((100, 3), np.float32)
    cache, keys = polygemm.EmbeddingCache(table, sets=2, ways=4), np.array([7, 7, -1, 99])
    cache.prefetch(keys)
    cache.prefetch(keys)
    cache.update(keys, np.arange(12, dtype=np.float32).reshape(4, 3))
    assert {name: count for name, count in cache.stats().items() if count} == dict(
        prefetches=2, hits=3, misses=3, loads=2
    )
    assert not table.any()
    del cache
    assert table[[7, 99]].tolist() == [[3, 4, 5], [9, 10, 11]]


def test_the_cache_keeps_its_table_alive(device):
    table = torch.ones(1 << 16, 8, device=device)
    cache = polygemm.EmbeddingCache(table, 4)
    table.data = torch.zeros_like(table)
    del table
    gc.collect()
    others = [torch.zeros(1 << 16, 8, device=device) for _ in range(3)]
    assert cache.gather(torch.tensor([5], device=device)).tolist() == [[1] * 8]
    del others


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_pooling_is_an_embedding_bag(device, mode):
    table, keys = integers(500, 20, device=device), torch.randint(500, (300,), device=device)
    offsets = torch.tensor([0, 0, 1, 40, 41, 300], device=device)
    cache = polygemm.EmbeddingCache(table.half(), 4)
    cache.prefetch(keys)
    expected = torch.nn.functional.embedding_bag(keys, table, offsets, mode=mode, include_last_offset=True)
    torch.testing.assert_close(cache.pool(keys, offsets, mode, out=torch.empty_like(expected)), expected)
    torch.testing.assert_close(cache.pool(keys, offsets, mode), expected.half())


def test_keys_of_several_features(device):
    cache = polygemm.EmbeddingCache(torch.zeros(30, 1, device=device), 1)
    indices, offsets, features = (
        torch.tensor(values, device=device)
        for values in ([9, -1, 3, 4, 0, 19], [0, 1, 2, 2, 4, 5, 6], [[0, 10], [-1, 0], [10, 20]])
    )
    assert cache.map_keys(indices, offsets, features).tolist() == [9, -1, -1, -1, 10, 29]


def test_pins_and_tags(device):
    table = integers(100, 4, device=device)
    cache, keys = polygemm.EmbeddingCache(table, 1, ways=2), torch.arange(100, device=device)
    cache.import_tags(torch.tensor([[50, 60]], device=device))
    slots = cache.pin(keys[50:51])
    cache.prefetch(keys[:2])
    assert cache.export_tags().tolist() == [[50, 0]]
    cache.unpin(slots)
    cache.prefetch(keys[:2])
    assert cache.export_tags().tolist() == [[1, 0]]
    assert torch.equal(cache.gather(keys), table)


def test_a_key_past_the_table_is_an_error_that_changes_nothing(device):
    table = torch.zeros(10, 2, device=device)
    cache, keys = polygemm.EmbeddingCache(table, 2), torch.tensor([3, 10], device=device)
    for step in (cache.prefetch, cache.lookup, cache.gather, lambda keys: cache.update(keys, table[:2] + 1)):
        with pytest.raises(ValueError, match=r"`keys\[1\]` is 10, but the table has 10 rows"):
            step(keys)
            cache.synchronize()
    cache.flush()
    assert not table.any()
    assert {name: count for name, count in cache.stats().items() if count} == {"out_of_range": 4}


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"sets": 0}, ValueError, "sets"),
        ({"sets": -1}, ValueError, "sets"),
        ({"sets": 1 << 26}, ValueError, "sets"),
        ({"ways": 129}, ValueError, "ways"),
        ({"policy": "fifo"}, ValueError, "lru or lfu"),
        ({"table": np.zeros((4, 2))}, TypeError, "f64"),
        ({"table": np.zeros(4, np.float32)}, ValueError, "2 axes"),
        ({"table": np.zeros((4, 2), np.float32).T}, ValueError, "contiguous"),
        ({"table": np.broadcast_to(np.float32(0), (4, 2))}, ValueError, "read-only"),
        ({"device": "cuda"}, ValueError, "PyTorch"),
    ],
)
def test_bad_settings(arguments, error, text):
    with pytest.raises(error, match=text):
        polygemm.EmbeddingCache(**{"table": np.zeros((4, 2), np.float32), "sets": 1, **arguments})


def test_an_error_survives_the_deletion_of_its_cache(device):
    with pytest.raises(TypeError, match="`keys` has type f32"):
        polygemm.EmbeddingCache(torch.zeros(4, 2, device=device), 1).prefetch(torch.ones(1, device=device))


def test_threads_share_a_cache():
    table = np.zeros((4000, 8), np.float32)
    cache = polygemm.EmbeddingCache(table, 8)

    def count_up(keys):
        for _ in range(50):
            cache.prefetch(keys)
            cache.update(keys, cache.gather(keys) + 1)

    threads = [threading.Thread(target=count_up, args=(keys,)) for keys in np.arange(4000).reshape(4, -1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    cache.flush()
    assert (table == 50).all()


@needs_gpu
def test_a_pinned_table_with_prefetches_on_a_second_stream():
    table = torch.zeros(200_000, 64).pin_memory()
    cache, side = polygemm.EmbeddingCache(table, 1000), torch.cuda.Stream()
    batches = [torch.randperm(200_000, device="cuda")[:15_000] for _ in range(31)]
    torch.cuda.synchronize()
    for keys, following in itertools.pairwise(batches):
        rows = cache.gather(keys)
        with torch.cuda.stream(side):
            cache.prefetch(following)
        cache.update(keys, rows + 1)
    assert all(cache.stats()[name] for name in ("hits", "conflicts", "write_backs"))
    del cache
    assert torch.equal(table, torch.cat(batches[:-1]).bincount(minlength=200_000).cpu().float()[:, None].expand(-1, 64))


@needs_gpu
def test_a_graph_replays_the_whole_cycle():
    table, keys = torch.zeros(5000, 16, device="cuda"), torch.zeros(300, dtype=torch.int64, device="cuda")
    cache, plain = polygemm.EmbeddingCache(table, 32), table.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cache.prefetch(keys)
        cache.update(keys, cache.gather(keys) + 1)
    for _ in range(20):
        keys.copy_(torch.randperm(5000, device="cuda")[:300])
        graph.replay()
        plain[keys] += 1
    assert cache.stats()["prefetches"] == 20
    del cache
    assert torch.equal(table, plain)


@needs_gpu
def test_a_table_that_the_gpu_cannot_reach_is_refused():
    with pytest.raises(ValueError, match="not pinned"):
        polygemm.EmbeddingCache(torch.zeros(4, 2), 1, device="cuda")
    with pytest.raises(ValueError, match="is on cuda:0"):
        polygemm.EmbeddingCache(torch.zeros(4, 2, device="cuda"), 1).prefetch(torch.tensor([1]))
