"""Mixed precision with one cast a step: bf16 working weights compute, and fp32 masters sum the gradients.

Autocast alone casts every weight again in every micro-batch, and leaves the experts' grouped matmuls in fp32.
The masters stay the model's parameters, so the optimizer, DDP and checkpoints see nothing else.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_llm.compat.transformers import fp32_module_patterns


@contextmanager
def working_weights(model: nn.Module, with_frozen_linears: bool = True) -> Iterator[None]:
    """Context in which the model computes with bf16 copies of its fp32 weights, forward and backward.

    Args:
        with_frozen_linears: If false, autocast casts frozen linear layers on use, so their copies never all exist.
    """
    slots = list(_slots(model, with_frozen_linears))
    copies = {master: _Cast.apply(master) for master in dict.fromkeys(master for _, _, master in slots)}
    # An instance attribute hides the parameter from `module.weight`, and not from `parameters()` or `state_dict()`.
    for module, name, master in slots:
        vars(module)[name] = copies[master]
    try:
        yield
    finally:
        for module, name, _ in slots:
            del vars(module)[name]


def _slots(model: nn.Module, with_frozen_linears: bool) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Each (module, name, master) that gets a working weight. A tied weight has several slots."""
    kept_in_fp32 = fp32_module_patterns(model)
    for path, module in model.named_modules():
        for name, master in module.named_parameters(recurse=False):
            has_copy = name in vars(module)
            if has_copy or master.dtype != torch.float32:
                continue
            if any(re.search(pattern, f"{path}.{name}") for pattern in kept_in_fp32):
                continue
            if with_frozen_linears or master.requires_grad or not isinstance(module, nn.Linear):
                yield module, name, master


class _Cast(torch.autograd.Function):
    """One node for all of a step's micro-batches. It saves no tensor, so each of them can go backward through it."""

    @staticmethod
    def forward(ctx: Any, master: Tensor) -> Tensor:
        ctx.master = master
        return master.to(torch.bfloat16)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        # Autograd would make an fp32 copy of the gradient first, which nearly doubles the bytes that move.
        # It still calls DDP's hook for the master.
        (gradient,) = upstream
        if ctx.master.grad is None:
            ctx.master.grad = torch.empty_like(ctx.master).copy_(gradient)
        else:
            ctx.master.grad.add_(gradient)
