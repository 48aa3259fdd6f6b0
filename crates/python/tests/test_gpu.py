"""Streams, graphs and the lifetime of arrays on a GPU."""

import polygemm
import pytest
import torch
from conftest import needs_gpu

pytestmark = needs_gpu


def integers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="`b` is on cpu:0, but `a` is on cuda:0"):
        polygemm.gemm(integers(4, 4), integers(4, 4).cpu())


def test_two_graphs_replay_at_once_and_after_a_larger_call():
    graphs = []
    for _ in range(2):
        # Odd sizes need workspace. Nothing is warmed up, so kernels are also prepared under capture.
        a, b, weight = integers(515, 1001), integers(1001, 517), integers(256, 512)
        bsr = polygemm.Bsr.from_dense(weight, 64)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            product = polygemm.gemm(a, b)
            sparse = polygemm.bsr_addmm(None, bsr, a[:512])
        graphs.append((graph, torch.cuda.Stream(), a, b, weight, bsr.values, product, sparse))
        del bsr
    for _ in range(2):
        for _, _, a, *_ in graphs:
            a.copy_(integers(*a.shape))
        torch.cuda.synchronize()
        for graph, stream, *_ in graphs * 20:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for _, _, a, b, weight, _, product, sparse in graphs:
            assert torch.equal(product, (a.double() @ b.double()).half())
            assert torch.equal(sparse, (weight.double() @ a[:512].double()).half())
        with torch.cuda.stream(torch.cuda.graph.default_capture_stream):
            polygemm.gemm(integers(3001, 3001), integers(3001, 3001))


def test_a_dropped_tensor_outlives_queued_work():
    a, side = torch.ones(512, 512, device="cuda"), torch.cuda.Stream()
    polygemm.gemm(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        out = polygemm.gemm(a, a)
    del a
    reused = [torch.zeros(512, 512, device="cuda") for _ in range(8)]
    side.synchronize()
    assert (out == 512).all() and len(reused) == 8


def test_cupy_on_a_side_stream_and_in_a_graph():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a = cupy.asarray(integers(70, 90).cpu().numpy(), "float32")
        result = polygemm.gemm(a[::-1], a.T)
        assert type(result) is cupy.ndarray and (result == a[::-1] @ a.T).all()
        assert (polygemm.bsr_addmm(None, polygemm.Bsr.from_dense(a, 10), a.T) == a @ a.T).all()
        stream.begin_capture()
        polygemm.gemm(a, a.T, out=result)
        graph = stream.end_capture()
        a *= 2
        graph.launch()
        assert (result == a @ a.T).all()
        assert (polygemm.gemm(a, torch.ones(90, 1, device="cuda"))[:, 0] == a.sum(1)).all()


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (128, 128, 65536), (512, 2048, 64), (48, 4096, 2048)])
@pytest.mark.parametrize("data", ["normal", "positive", "cancelling", "wide"])
def test_f32_is_as_accurate_as_sgemm(shape, data):
    torch.manual_seed(0)
    m, n, k = shape
    a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
    if data == "positive":
        a, b = a.abs(), b.abs()
    elif data == "cancelling":
        a, b = a + 100, b + 100 * (-1) ** torch.arange(k, device="cuda")[:, None]
    elif data == "wide":
        a, b = (x * 2.0 ** torch.randint_like(x, -20, 21) for x in (a, b))
    exact = a.double() @ b.double()
    assert (polygemm.gemm(a, b) - exact).norm() <= 1.1 * (a @ b - exact).norm()
