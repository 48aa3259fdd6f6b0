"""polygemm.torch: gradients, compilation and the block-sparse layer."""

import copy
import io

import polygemm
import polygemm.torch as pt
import pytest
import torch
from torch import nn


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("batches", [((), ()), ((2, 1), (3,))])
def test_gradients_match_finite_differences(activation, batches):
    torch.manual_seed(0)
    shapes = [(*batches[0], 3, 4), (*batches[1], 4, 2), (2,), (*batches[0], 3), (1, 2)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def product(a, b, bias, left, right):
        return pt.gemm(a, b, input=bias, alpha=0.5, beta=2, left_alpha=left, right_alpha=right, activation=activation)

    assert torch.autograd.gradcheck(product, tensors)


def test_the_registered_op_is_well_formed():
    a, b = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (4, 5)])
    report = torch.library.opcheck(torch.ops.polygemm.gemm, (a, b, None, None, None, 1.0, 1.0, "silu", None, False))
    assert set(report.values()) == {"SUCCESS"}


def test_overwriting_a_saved_tensor_is_seen_by_autograd():
    weight, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (weight * saved).sum()
    polygemm.gemm(torch.ones(2, 2), torch.ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def pruned_model(device):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32), nn.Linear(32, 5)).to(device)
    with torch.no_grad():
        model[0].weight.view(8, 16, 4, 16)[:, :, 1:] = 0
    return model


def test_sparsify_swaps_only_pruned_layers_and_keeps_the_result(device):
    model, x = pruned_model(device), torch.randn(3, 7, 64, device=device)
    expected = model(x)
    assert pt.sparsify(model, block=16) == ["0"]
    torch.save(model, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for same in (model, copy.deepcopy(model), loaded):
        torch.testing.assert_close(same(x), expected)
    torch.testing.assert_close(model.to("cpu", torch.float64)(x.cpu().double()).float(), expected.cpu())
    with pytest.raises(ValueError, match="no gradient"):
        model(x.cpu().double().requires_grad_())


def test_loading_a_state_replaces_the_indices_too():
    first, second = (pt.BlockSparseLinear(polygemm.Bsr([0, 1], [col], torch.ones(1, 2, 2), (2, 4))) for col in (0, 1))
    first.load_state_dict(second.state_dict())
    assert first(torch.tensor([1.0, 2, 3, 4])).tolist() == [7, 7]


def test_compiles_into_one_graph(device):
    model, x = pruned_model(device), torch.randn(8, 64, device=device)
    pt.sparsify(model, block=16)
    weight, bsr = torch.randn(5, 4, device=device, requires_grad=True), polygemm.Bsr.from_dense(x, 8)
    tags = torch.tensor([[1], [5], [3], [2]], device=device)

    def forward(x):
        with torch.no_grad():
            hidden = model(x) + pt.bsr_addmm(None, bsr, x.T)[:, :5]
        return pt.gemm(hidden, weight, activation="silu") + pt.cache_lookup(tags[:, 0], tags)

    results = [function(x) for function in (forward, torch.compile(forward, fullgraph=True))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), weight) for result in results))
