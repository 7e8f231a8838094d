"""Mixed precision with one cast a step: bf16 working weights compute, and fp32 masters sum the gradients.

Autocast alone casts every weight again in every micro-batch, and leaves the experts' grouped matmuls in fp32.
The masters stay the model's parameters, so the optimizer, DDP and checkpoints see nothing else.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lit_llm.compat.torch_ops import fills_grad_attributes
from lit_llm.compat.transformers import fp32_module_patterns
from lit_llm.model.kernels.accumulating import add_matmul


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
    uses = Counter(master for _, _, master in slots)
    untied = [(module, name, copies[master]) for module, name, master in slots if uses[master] == 1]
    linears = [module for module, name, working in untied if _trains_as_linear(module, name, working)]
    for linear in linears:
        vars(linear)["forward"] = MethodType(_linear_forward, linear)
    try:
        yield
    finally:
        for module, name, _ in slots:
            del vars(module)[name]
        for linear in linears:
            del vars(linear)["forward"]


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


def _trains_as_linear(module: nn.Module, name: str, working: Tensor) -> bool:
    is_plain = type(module) is nn.Linear and "forward" not in vars(module)
    return is_plain and name == "weight" and working.requires_grad


def _linear_forward(self: Any, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return nn.functional.linear(x, self.weight, self.bias)
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_autocast_enabled(x.device.type):
        rows = rows.to(self.weight.dtype)
    master = self.weight.grad_fn.master
    output = _Linear.apply(rows, self.weight.detach(), master, self.bias)
    return output.view(*x.shape[:-1], self.out_features)


class _Linear(torch.autograd.Function):
    """`F.linear` on a working weight, whose gradient's matmul adds straight into the master's gradient.

    That spares writing it in bf16 and reading it again in each micro-batch. It also lets DDP reduce a layer's gradient
    while the layers below it go backward: autograd runs the casts last, since they were made first.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, working: Tensor, master: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, working)
        ctx.master = master
        return nn.functional.linear(rows, working, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, working = ctx.saved_tensors
        (d_output,) = upstream
        d_rows = d_output @ working if ctx.needs_input_grad[0] else None
        d_bias = d_output.sum(0) if ctx.needs_input_grad[3] else None
        if not fills_grad_attributes():
            return d_rows, None, d_output.T @ rows, d_bias
        if ctx.master.grad is None:
            ctx.master.grad = torch.zeros_like(ctx.master)
        add_matmul(ctx.master.grad, d_output.T, rows)
        return d_rows, None, None, d_bias
