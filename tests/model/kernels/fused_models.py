"""Tiny models with each kind of part that fused kernels replace, and the check against their own code."""

import torch

from lit_llm import LoRA
from lit_llm.model.kernels.fusing import fused
from tests import tiny

SETTINGS = {
    "smollm3": {"no_rope_layer_interval": 2},  # its second layer has no RoPE
    "qwen3": {},  # a norm for each head
    "gemma2": {},  # GeGLU, and norms that add 1 to their weight and feed the residual stream
    "olmo2": {},  # norms that round last
    "phi": {},  # RoPE on a part of each head
}


def uneven(family="llama", way="full"):
    """Norms start as ones and adapters as zeros, which would hide a weight that is applied in the wrong place."""
    model = tiny.model(family, **tiny.GROUPED, **SETTINGS.get(family, {})).train()
    if way == "checkpointed":
        model.activation_checkpointing_enable({"use_reentrant": False})
    if way == "lora":
        model = LoRA(r=2).apply(model, [])
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def loss_and_gradients(model, rows=1):
    ids = torch.randint(256, (rows, 5), generator=torch.Generator().manual_seed(0)).to(model.device)
    loss = model(ids, labels=ids, use_cache=False).loss
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def assert_own_loss_and_gradients(model, fusing, rows=1):
    with fused(model, fusing):
        found = loss_and_gradients(model, rows)

    torch.testing.assert_close(found, loss_and_gradients(model, rows))
