"""Timing whole models, for the examples."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def race(models: Mapping[str, Callable[[], object]], rounds: int = 5) -> None:
    """Runs warmed-up models in turn, and prints each one's median time and its ratio to the last one's."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            model()
            getattr(torch, DEVICE).synchronize()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    for name, seconds in medians.items():
        print(f"{name:>24}: {seconds * 1e3:9.2f} ms, {seconds / [*medians.values()][-1]:.2f}x the time of the last")
