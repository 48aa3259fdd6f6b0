"""Plots BsrAddmm's speed over the dense peer's against sparsity, and prints where each block size breaks even.

The input is what `polygemm bench benches/workloads/bsr-sparsity.csv --json FILE` writes. It needs matplotlib.
"""

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

# A sparsity in percent, and the dense time over polygemm's.
Point = tuple[float, float]


def break_even(points: list[Point]) -> str:
    """The sparsity from which polygemm stays faster, interpolated between the measured ones."""
    if points[-1][1] < 1:
        return "never"
    for (right, above), (left, below) in itertools.pairwise(reversed(points)):
        if below < 1:
            return f"{left + (right - left) * (1 - below) / (above - below):.0f}%"
    return f"{points[0][0]:.0f}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    curves: dict[str, list[Point]] = defaultdict(list)
    for row in results["rows"]:
        if row["op"] == "bsr_addmm" and row["verified"] and row["ratio"]:
            curves[row["problem"]["block"]].append((100 * float(row["problem"]["sparsity"]), row["ratio"]))
    if not curves:
        parser.error(f"{options.results} has no verified BsrAddmm row with a peer")

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "polygemm"})
    figure, axes = pyplot.subplots(figsize=(7, 4.5), layout="constrained")
    for block, points in curves.items():
        points.sort()
        label = f"blocks of {block}: even at {break_even(points)}"
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
        print(label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title=results["device"], xlabel="absent blocks (%)", ylabel="dense time over polygemm's")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(options.image, metadata={"Date": None})


if __name__ == "__main__":
    main()
