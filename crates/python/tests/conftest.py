import os
import subprocess
import sys
import tempfile

import pytest
import torch

os.environ.setdefault("POLYGEMM_CACHE_DIR", tempfile.mkdtemp())
# Some tests look for the tuning file in a cache folder of their own.
os.environ.pop("POLYGEMM_TUNE_FILE", None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """A device to test on. On a GPU the test runs on a side stream."""
    torch.manual_seed(0)
    if request.param == "cpu":
        yield "cpu"
    else:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield "cuda"
        torch.cuda.synchronize()
