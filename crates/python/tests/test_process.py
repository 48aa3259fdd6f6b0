"""Importing, forking, threads, the command and the distributed example."""

import concurrent.futures
import sys
import threading
import time
from pathlib import Path

import numpy as np
import polygemm
import pytest
from conftest import python


def test_importing_starts_no_thread_driver_or_array_library():
    done = python(
        "-c",
        """
import os, sys, polygemm
assert len(os.listdir('/proc/self/task')) == 1
assert 'libcuda' not in open('/proc/self/maps').read()
assert not {'numpy', 'torch'} & set(sys.modules)
""",
    )
    assert done.returncode == 0, done.stderr


def test_a_forked_child_computes_after_its_parent_has():
    done = python(
        "-c",
        """
import os, numpy, polygemm
a = numpy.ones((300, 300), 'float32')
right = lambda: bool((polygemm.gemm(a, a) == 300).all())
assert right()
if (child := os.fork()) == 0:
    os._exit(0 if right() else 1)
assert os.waitpid(child, 0)[1] == 0 and right()
""",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("early", ["import polygemm", "pass"])
def test_tensors_use_pytorchs_threads_but_not_after_a_fork(early):
    done = python(
        "-c",
        f"""
import os, pathlib, torch
{early}
def threads_started():
    import polygemm
    assert polygemm.gemm(a, a)[-1, -1].item() == 300
    return any(path.read_text().startswith('polygemm-') for path in pathlib.Path('/proc/self/task').glob('*/comm'))
a = torch.ones(300, 300)
assert (a @ a).sum() > 0
if (child := os.fork()) == 0:
    os._exit(0 if threads_started() else 1)
assert os.waitpid(child, 0)[1] == 0 and not threads_started()
""",
        POLYGEMM_THREADS="2",
    )
    assert done.returncode == 0, done.stderr


def test_lent_threads_obey_pytorch_and_leave_it_working_after_a_fork():
    done = python(
        "-c",
        """
import os, threading, numpy, polygemm, torch
a, grew = torch.from_numpy(numpy.ones((300, 300), 'float32')), []
def multiply():
    before = len(os.listdir('/proc/self/task'))
    polygemm.gemm(a, a)
    grew.append(len(os.listdir('/proc/self/task')) > before)
torch.set_num_threads(1)
(thread := threading.Thread(target=multiply)).start()
thread.join()
torch.set_num_threads(2)
polygemm.gemm(a, a)
if (child := os.fork()) == 0:
    os._exit(0 if torch.ones(1 << 20).sum() == 1 << 20 else 1)
assert os.waitpid(child, 0)[1] == 0 and grew == [False] and polygemm.gemm(a, a)[0, 0] == 300
""",
        POLYGEMM_THREADS="2",
    )
    assert done.returncode == 0, done.stderr


def test_concurrent_callers_get_their_own_results():
    def work(value):
        a, b = np.full((96, 96), value, np.float32), np.ones((96, 96), np.float32)
        return all((polygemm.gemm(a, b) == 96 * value).all() for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_other_threads_run_during_a_call():
    a, ticks, stop = np.ones((400, 400), np.float32), [], threading.Event()

    def tick():
        while not stop.is_set():
            ticks.append(None)
            time.sleep(0.0001)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    # With this interval, only a call that releases the GIL lets the other thread in.
    sys.setswitchinterval(1000)
    try:
        out = polygemm.gemm(a, a)
        thread.start()
        before = len(ticks)
        assert any(polygemm.gemm(a, a, out=out) is out and len(ticks) > before for _ in range(1000))
    finally:
        stop.set()
        sys.setswitchinterval(interval)


def test_the_command():
    assert "selected: cpu" in python("-m", "polygemm", "devices", POLYGEMM_BACKEND="cpu").stdout
    assert python("-m", "polygemm", "devices", POLYGEMM_BACKEND="cdua").returncode == 2


def test_two_ranks_match_one_process_and_share_a_tuning_file(tmp_path):
    done = python(Path(__file__).parents[1] / "examples/tensor_parallel.py", POLYGEMM_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0 and done.stdout.count("matches one process") == 2, done.stderr
    results = (tmp_path / "tuning.tsv").read_text()
    assert "m=48 n=512 k=256" in results and "m=48 n=256 k=512" in results, results
