"""A tensor-parallel MLP under `torch.distributed`, checked against one process.

polygemm computes on one device. To use several devices or machines, each rank multiplies its own shard, and the
framework's collectives join the results. This starts two gloo ranks on this machine; they share one tuning file.
"""

import os
import tempfile
from pathlib import Path

import polygemm
import torch
import torch.distributed as dist
import torch.multiprocessing

RANKS = 2


def run_rank(rank: int, rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    x, up, bias, down = (
        torch.randn(48, 256),
        torch.randn(1024, 256) / 16,
        torch.randn(1024),
        torch.randn(256, 1024) / 32,
    )

    # The first layer is split by its outputs and the second by its inputs, so one sum joins them.
    hidden = polygemm.gemm(x, up.chunk(RANKS)[rank].T, input=bias.chunk(RANKS)[rank], activation="gelu")
    y = polygemm.gemm(hidden, down.chunk(RANKS, dim=1)[rank].T)
    dist.all_reduce(y)

    whole = torch.nn.functional.gelu(x @ up.T + bias) @ down.T
    torch.testing.assert_close(y, whole, rtol=1e-4, atol=1e-4)
    print(f"rank {rank} matches one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("POLYGEMM_TUNE", "on")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, args=(Path(folder, "store").as_uri(),), nprocs=RANKS)
