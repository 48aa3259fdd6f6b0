"""GPT-2 with every product on polygemm: it must give the original's tokens. It needs PyTorch and transformers."""

import copy
import functools
from typing import Any

import polygemm
import torch
from timing import DEVICE, race
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoTokenizer, GPT2LMHeadModel
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

MODEL = "openai-community/gpt2"


def attention(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    batch, heads, tokens, width = queries.shape
    scores = polygemm.gemm(queries, keys.mT, input=mask, alpha=width**-0.5)
    # The result is written straight into the layout that the next layer reads.
    context = queries.new_empty((batch, tokens, heads, width))
    polygemm.gemm(scores.softmax(-1), values, out=context.transpose(1, 2))
    return context, None


def move_products(model: Any) -> None:
    AttentionInterface.register("polygemm", attention)
    AttentionMaskInterface.register("polygemm", eager_mask)
    model.set_attn_implementation("polygemm")
    for name, layer in model.named_modules():
        if isinstance(layer, Conv1D):
            activation = "gelu_tanh" if name.endswith("mlp.c_fc") else None
            layer.forward = functools.partial(polygemm.gemm, b=layer.weight, input=layer.bias, activation=activation)
    for block in model.transformer.h:
        block.mlp.act = nn.Identity()
    model.lm_head.forward = functools.partial(polygemm.gemm, b=model.lm_head.weight.T)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    original = GPT2LMHeadModel.from_pretrained(MODEL).to(DEVICE).eval()
    move_products(ours := copy.deepcopy(original))
    prompt = tokenizer("The fastest way to multiply two matrices is", return_tensors="pt").to(DEVICE)

    def generate(model: Any) -> Any:
        return model.generate(**prompt, max_new_tokens=32, do_sample=False, pad_token_id=tokenizer.eos_token_id)[0]

    tokens = generate(ours)
    torch.testing.assert_close(tokens, generate(original))
    print(f"the same tokens on {DEVICE}: {tokenizer.decode(tokens)!r}")
    race({"PyTorch": lambda: generate(original), "polygemm": lambda: generate(ours)}, rounds=3)


if __name__ == "__main__":
    main()
