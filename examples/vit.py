"""ViT-B/16 with its MLP weights pruned to 80% in 64x64 blocks: it must match the masked dense model.

The weights are random, which does not change the timings. It needs PyTorch and transformers.
"""

import copy
import functools
from typing import Any

import polygemm.torch
import torch
from timing import DEVICE, race
from torch import Tensor, nn
from transformers import ViTConfig, ViTModel

BLOCK, SPARSITY = 64, 0.8
BATCH, DTYPE = (256, torch.bfloat16) if DEVICE == "cuda" else (4, torch.float32)


def mlp_layers(model: nn.Module) -> list[nn.Linear]:
    linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return [layer for layer in linears if layer.in_features != layer.out_features]


def prune(weight: Tensor) -> None:
    """Zeroes the blocks of least magnitude."""
    blocks = weight.view(weight.shape[0] // BLOCK, BLOCK, -1, BLOCK)
    norms = blocks.float().square().sum((1, 3), keepdim=True)
    blocks *= norms > norms.quantile(SPARSITY)


def with_polygemm(masked: nn.Module) -> Any:
    model = copy.deepcopy(masked)
    print(f"{len(polygemm.torch.sparsify(model, BLOCK))} layers are block-sparse")
    # Each MLP's GELU moves into the layer before it.
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, polygemm.torch.BlockSparseLinear) and child.out_features > child.in_features:
                child.activation = "gelu"
            elif "GELU" in type(child).__name__:
                setattr(parent, name, nn.Identity())
    return model


def with_pytorch_bsr(masked: nn.Module) -> Any:
    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return nn.functional.linear(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2])

    model = copy.deepcopy(masked)
    for layer in mlp_layers(model):
        layer.forward = functools.partial(forward, weight=layer.weight.to_sparse_bsr(BLOCK), bias=layer.bias)
    return model


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        masked, images = (
            ViTModel(ViTConfig(), add_pooling_layer=False).to(DTYPE).eval(),
            torch.randn(BATCH, 3, 224, 224),
        )
    for layer in mlp_layers(masked):
        prune(layer.weight)
        layer.bias.normal_(std=0.02)
    models = {"dense": masked, "PyTorch's BSR": with_pytorch_bsr(masked), "polygemm": with_polygemm(masked)}

    exact = copy.deepcopy(masked).double()(images[:4].double()).last_hidden_state
    images = images.to(DTYPE)
    errors = {
        name: float((model(images).last_hidden_state[:4] - exact).norm() / exact.norm())
        for name, model in models.items()
    }
    print("error against f64:", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    if not errors["polygemm"] <= 1.5 * errors["dense"]:
        raise SystemExit("polygemm's model does not match the masked dense model")
    race({name: functools.partial(model, images) for name, model in models.items()})


if __name__ == "__main__":
    main()
