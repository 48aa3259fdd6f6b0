"""A damaged cache, a full disk, a fork and an exit with work queued, each in a process of its own."""

import pytest
from conftest import needs_gpu, python

PROGRAM = """
import os, resource, sys, polygemm
xp = __import__(sys.argv[1])
a = xp.asarray(__import__('numpy').ones((300, 8, 8), 'float32'))
out = xp.empty_like(a)
right = lambda: polygemm.gemm(a, a, out=out).tolist() == [[[8] * 8] * 8] * 300
"""


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=needs_gpu)])
def run(request, tmp_path):
    def run(code):
        done = python("-c", PROGRAM + code, request.param, POLYGEMM_CACHE_DIR=str(tmp_path), POLYGEMM_TUNE="on")
        assert done.returncode == 0 and "panicked" not in done.stderr, done.stderr

    return run


def test_a_damaged_cache_gives_the_right_result(run, tmp_path):
    run("assert right()")
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert files
    for path in files:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2] + bytes(byte ^ 0x55 for byte in whole[len(whole) // 2 :]))
    run("assert right()")


def test_a_full_disk_gives_the_right_result_and_leaves_no_damage(run, tmp_path):
    run("resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))\nassert right()")
    assert not (tmp_path / "tuning.tsv").exists() and not list(tmp_path.glob("kernels/*"))


def test_a_forked_child_computes_or_says_why_not(run):
    run("""
assert right()
if (child := os.fork()) == 0:
    try:
        os._exit(0 if right() else 1)
    except RuntimeError as error:
        print(error, file=sys.stderr, flush=True)
        # CuPy meets the dead driver first, as it exports the array.
        os._exit(0 if sys.argv[1] == 'cupy' and 'initialization error' in str(error) else 1)
assert os.waitpid(child, 0)[1] == 0 and right()
""")


def test_an_exit_with_work_queued_is_clean(run):
    run("for _ in range(2000): polygemm.gemm(a, a)")
