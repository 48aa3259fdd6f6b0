"""CacheLookup against a model of FBGEMM's rules, and against FBGEMM where FBGEMM_TBE_CACHE names its library."""

import os

import polygemm
import pytest
import torch
from conftest import needs_gpu


def home(key, sets):
    mixed = key % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        mixed = (mixed ^ mixed >> 33) * factor % 2**64
    return (mixed ^ mixed >> 33) % sets


def filled(sets, ways):
    """Tags that hold even keys, and where each of those is."""
    tags, slots = [[] for _ in range(sets)], {}
    for key in range(0, 2 * sets * ways, 2):
        row = tags[index := home(key, sets)]
        if len(row) < ways:
            slots[key] = index * ways + len(row)
            row.append(key)
    return torch.tensor([row + [-1] * (ways - len(row)) for row in tags]), slots


@pytest.mark.parametrize("ways", [1, 5, 32, 128])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_matches_the_model(device, ways, dtype):
    tags, slots = filled(37, ways)
    keys = torch.randint(-1, 74 * ways, (2000,), dtype=dtype)[:: 1 + ways % 2]
    misses = torch.zeros(1, dtype=torch.int64, device=device)
    result = polygemm.cache_lookup(keys.to(device), tags.to(device), 2, misses=misses)
    assert result.dtype == torch.int32
    assert result.tolist() == [-1 if key == 2 else slots.get(key, -1) for key in keys.tolist()]
    assert misses.item() == sum(key != 2 and key not in slots for key in keys.tolist())


@needs_gpu
@pytest.mark.skipif("FBGEMM_TBE_CACHE" not in os.environ, reason="needs FBGEMM")
def test_matches_fbgemm_on_a_side_stream_and_in_a_graph():
    torch.ops.load_library(os.environ["FBGEMM_TBE_CACHE"])
    tags, keys = filled(1000, 32)[0].cuda(), torch.zeros(100_000, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = polygemm.cache_lookup(keys, tags, 8)
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = torch.ops.fbgemm.lxu_cache_lookup(keys.random_(70_000), tags, 8)
        graph.replay()
        assert torch.equal(replayed, expected) and torch.equal(polygemm.cache_lookup(keys, tags, 8), expected)
