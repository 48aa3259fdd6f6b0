"""Races the Python package against PyTorch, tuned Triton and NumPy on workload files, in one process.

Without a workload it compares the host's time for one tiny call, for each kind of array that is installed, and for
building a sparse matrix.
Run it with POLYGEMM_TUNE=on for tuned figures. `fbgemm_race.py` races lookups.
"""

import argparse
import contextlib
import functools
import importlib
import math
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import polygemm
import torch
from polygemm._kinds import TYPE_NAMES
from polygemm._native import read_workload
from torch import Tensor

Row = dict[str, str]
# A contender's calls, one for each set of operands.
Calls = list[Callable[[], object]]
DENSE_COLUMNS = {"suite", "batch", "m", "n", "k", "layout", "in", "out", "input", "activation"}
SPARSE_COLUMNS = {"suite", "m", "n", "k", "out", "block", "sparsity", "dense_layout", "dtype"}
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda out: out,
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "silu": torch.ops.aten.silu_.default,
}
# Columns of a tile, pipeline stages and warps: the launch settings that win somewhere on Hopper.
TRITON_SETTINGS = [(64, 4, 1), (128, 3, 2), (128, 3, 4), (256, 2, 4), (256, 3, 4), (256, 3, 8)]
BEYOND_L2 = 256 << 20


def on_gpu() -> bool:
    return bool(torch.get_default_device().type == "cuda")


def await_quiet() -> None:
    """Waits, for up to a second, until the threads that spin after a library's last call have stopped."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def timer(calls: Calls) -> Callable[[], float]:
    """Gives the microseconds of one call: from a graph's replay on a GPU, else from the host's clock."""

    def on_host() -> float:
        await_quiet()
        count = max(1, int(0.02 / timeit.timeit(calls[0], number=1)))
        return statistics.median(timeit.repeat(calls[0], number=1, repeat=count)) * 1e6

    def on_device() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay keeps the device busy while the second is queued.
        for step in (graph.replay, start.record, graph.replay, end.record, end.synchronize):
            step()
        return float(start.elapsed_time(end) * 1e3 / len(calls))

    calls[0]()
    if not on_gpu():
        return on_host
    calls = calls * math.ceil(4 / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    return on_device


def random(shape: tuple[int, ...], dtype: str, layout: str = "n") -> Tensor:
    if layout == "t":
        return random((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    kind = getattr(torch, TYPE_NAMES[dtype])
    return torch.randn(shape, dtype=kind) if kind.is_floating_point else torch.randint(-8, 9, shape, dtype=kind)


def rotation(make: Callable[[], tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
    """Enough sets of operands that a GPU's cache does not hold them."""
    first = make()
    count = min(32, math.ceil(BEYOND_L2 / sum(tensor.nbytes for tensor in first))) if on_gpu() else 1
    return [first, *(make() for _ in range(count - 1))]


def dense_peers(sets: list[tuple[Tensor, ...]]) -> dict[str, Calls]:
    a, _, out = sets[0]
    multiply = torch._int_mm if a.dtype == torch.int8 else torch.bmm if a.ndim == 3 else torch.mm
    widen = {"out_dtype": out.dtype} if a.dtype not in (out.dtype, torch.int8) else {}
    peers: dict[str, Calls] = {"torch": [functools.partial(multiply, a, b, out=out, **widen) for a, b, out in sets]}
    if not on_gpu() and a.dtype in (torch.float32, torch.float64):
        peers["numpy"] = [functools.partial(numpy.matmul, *(tensor.numpy() for tensor in sets[0]))]
    return peers


def with_epilogue(a: Tensor, b: Tensor, *, input: Tensor | None, activation: str | None, out: Tensor) -> Tensor:
    """PyTorch's way to the same result. Only ReLU is fused: its fused GELU is the other kind on some devices."""
    if input is None:
        return ACTIVATIONS[activation](torch.matmul(a, b, out=out))
    if activation == "relu" and a.ndim == 2:
        return torch._addmm_activation(input, a, b, out=out)
    return ACTIVATIONS[activation]((torch.addmm if a.ndim == 2 else torch.baddbmm)(input, a, b, out=out))


def dense_contenders(row: Row) -> tuple[Callable[[], None], dict[str, Calls]]:
    batch, m, n, k = (int(row["batch"]),) if "batch" in row else (), int(row["m"]), int(row["n"]), int(row["k"])
    result = row.get("out", row["in"])
    shapes = [((m, k), row["in"], row["layout"][0]), ((k, n), row["in"], row["layout"][1]), ((m, n), result, "n")]
    sets = rotation(lambda: tuple(random((*batch, *shape), dtype, layout) for shape, dtype, layout in shapes))
    addend = random((n,) if row["input"] == "bias" else (*batch, m, n), result) if "input" in row else None
    epilogue: dict[str, Any] = {"input": addend, "activation": row.get("activation")}
    ours: Calls = [functools.partial(polygemm.gemm, a, b, out=out, **epilogue) for a, b, out in sets]
    theirs: Calls = [functools.partial(with_epilogue, a, b, out=out, **epilogue) for a, b, out in sets]
    peers = {"torch": theirs} if row.keys() & epilogue.keys() else dense_peers(sets)
    return functools.partial(check, *sets[0], **epilogue), {"polygemm": ours} | peers


def sparse_contenders(row: Row) -> tuple[Callable[[], None], dict[str, Calls]]:
    m, n, k, dtype = int(row["m"]), int(row["n"]), int(row["k"]), row["dtype"]
    rows, cols = (int(side) for side in (row["block"].split("x") * 2)[:2])
    places = m // rows * (k // cols)
    present = (torch.randperm(places) < round(places * (1 - float(row["sparsity"])))).view(-1, k // cols)
    mask = present.repeat_interleave(rows, 0).repeat_interleave(cols, 1)
    sets = rotation(
        lambda: (
            random((m, k), dtype) * mask,
            random((k, n), dtype, row["dense_layout"]),
            random((m, n), row.get("out", dtype)),
        )
    )
    sparse = [(a.to_sparse_bsr((rows, cols)), b, out) for a, b, out in sets]
    shared = polygemm.Bsr.from_torch(sparse[0][0])
    ours: Calls = [
        functools.partial(polygemm.bsr_addmm, None, shared._with_values(s.values()), b, out=out) for s, b, out in sparse
    ]
    verify, contenders = functools.partial(check, *sets[0]), {"polygemm": ours} | dense_peers(sets)
    if not on_gpu():
        contenders["torch_bsr"] = [functools.partial(torch.addmm, out, s, b, beta=0, out=out) for s, b, out in sparse]
        return verify, contenders
    triton = importlib.import_module("torch.sparse._triton_ops").bsr_dense_addmm
    tuned = [
        {"SPLIT_N": max(1, n // tile), "GROUP_SIZE_ROW": 4, "num_stages": stages, "num_warps": warps}
        for tile, stages, warps in TRITON_SETTINGS
    ]
    for name, meta in [("triton", None), *((f"triton_tuned/{index}", meta) for index, meta in enumerate(tuned))]:
        contenders[name] = [
            functools.partial(triton, out, s, b, beta=0, out=out, meta=meta, skip_checks=True) for s, b, out in sparse
        ]
    return verify, contenders


def check(a: Tensor, b: Tensor, out: Tensor, input: Tensor | None = None, activation: str | None = None) -> None:
    """Compares some rows and columns of the last product with f64."""
    addend = (out.new_zeros(()) if input is None else input).expand_as(out)
    a, b, out, addend = (tensor[-1] if tensor.ndim == 3 else tensor for tensor in (a, b, out, addend))
    rows, cols = (torch.linspace(0, length - 1, 64).long() for length in out.shape)
    exact = ACTIVATIONS[activation](a[rows].double() @ b[:, cols].double() + addend[rows][:, cols])
    if not (out[rows][:, cols] - exact).norm() <= (1e-2 if out.itemsize == 2 else 1e-4) * exact.norm():
        raise SystemExit("polygemm's result is wrong")


def product_times(row: Row) -> dict[str, float]:
    """Each library's microseconds. Of contenders named `library/variant`, the best counts."""
    verify, contenders = (sparse_contenders if "block" in row else dense_contenders)(row)
    timers = {"polygemm": timer(contenders.pop("polygemm"))}
    verify()
    for name, calls in contenders.items():
        # A peer refuses some shapes and types, each with an exception of its own.
        with contextlib.suppress(Exception):
            timers[name] = timer(calls)
    rounds = [{name: measure() for name, measure in timers.items()} for _ in range(5)]
    times: dict[str, float] = {}
    for name in timers:
        library = name.partition("/")[0]
        times[library] = min(times.get(library, math.inf), statistics.median(each[name] for each in rounds))
    return times


def race(rows: list[Row]) -> None:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        known = (
            SPARSE_COLUMNS if "block" in row else DENSE_COLUMNS - ({"input"} if row.get("input") == "out" else set())
        )
        if unknown := sorted(row.keys() - known):
            print(",".join(row.values()), f"is left to `polygemm bench`, for its columns {unknown}")
            continue
        times = product_times(row)
        figures = [f"{name}={micros:.1f}us" for name, micros in times.items()]
        if peers := [micros for name, micros in times.items() if name != "polygemm"]:
            ratios.setdefault(row["suite"], []).append(ratio := min(peers) / times["polygemm"])
            figures.append(f"{ratio:.2f}x")
        print(",".join(row.values()), *figures, flush=True)
    for suite, each in ratios.items():
        print(f"{suite}: {statistics.geometric_mean(each):.2f}x the best peer, and at least {min(each):.2f}x")


def tiny_calls(device: str) -> Iterator[tuple[str, Callable[[], object], Callable[[], object]]]:
    """For each kind of array: polygemm's 4x4x4 product, and the library's own."""
    kinds: list[tuple[str, Any, Any]] = [("torch", torch.mm, torch.ones(4, 4, device=device))]
    with contextlib.suppress(ImportError):
        module = importlib.import_module("cupy") if device == "cuda" else numpy
        kinds.append((module.__name__, module.matmul, module.ones((4, 4), "float32")))
    for name, multiply, a in kinds:
        ours, theirs = functools.partial(polygemm.gemm, a, a), functools.partial(multiply, a, a)
        yield f"{name}, out=", functools.partial(ours, out=a * 0), functools.partial(theirs, out=a * 0)
        yield name, ours, theirs
    with contextlib.suppress(ImportError):
        a = importlib.import_module("jax.numpy").ones((4, 4))
        yield "jax", functools.partial(polygemm.gemm, a, a), lambda: (a @ a).block_until_ready()


def host_times(device: str) -> None:
    for name, *calls in tiny_calls(device):
        rounds = [[timeit.timeit(call, number=200) / 200e-6 for call in calls] for _ in range(15)]
        ours, theirs = (statistics.median(each) for each in zip(*rounds, strict=True))
        print(f"{name:12} polygemm={ours:.2f}us own={theirs:.2f}us")


def building_times() -> None:
    for side in (512, 4096):
        mask = (torch.rand(side // 32, side // 32) < 0.2).repeat_interleave(32, 0).repeat_interleave(32, 1)
        dense = random((side, side), "f16") * mask
        builders = (functools.partial(polygemm.Bsr.from_dense, dense, 32), functools.partial(dense.to_sparse_bsr, 32))
        ours, theirs = (min(timeit.repeat(build, number=1, repeat=7)) * 1e3 for build in builders)
        print(f"Bsr.from_dense of side {side}: polygemm={ours:.2f}ms torch={theirs:.2f}ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", type=Path)
    parser.add_argument("--suite", action="append", help="only the rows of this suite; may be repeated")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if not options.workloads:
        # Before a default device is set, since that sends every call on a tensor through Python.
        host_times(options.device)
    torch.set_default_device(options.device)
    torch.manual_seed(0)
    if not options.workloads:
        return building_times()
    try:
        rows = [row for path in options.workloads for row in read_workload(path)]
    except ValueError as error:
        parser.error(str(error))
    chosen = [row for row in rows if row["suite"] in (options.suite or [row["suite"]])]
    return race(chosen) if chosen else parser.error("no row is in those suites")


if __name__ == "__main__":
    main()
