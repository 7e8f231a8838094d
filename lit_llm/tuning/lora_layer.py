"""peft's LoRA linear layer, without peft's temporary tensors of the input's and the output's size."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from lit_llm.compat.torch_modules import forward_hooks, forward_pre_hooks
from lit_llm.model.kernels.cpu_matmul import matmul


class AccumulatingLinear(lora.Linear):
    """Adds the adapter's output to the base layer's output in place. Unusual cases fall back to peft's forward."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # In 16 bits this rounds once and peft rounds twice. Validation uses peft, as the adapter's users will.
        if args or kwargs or not torch.is_grad_enabled() or not self._is_ordinary(x):
            return super().forward(x, *args, **kwargs)
        (name,) = self.active_adapters
        rows = x.flatten(0, -2)
        if not torch.compiler.is_compiling() and self._can_fuse_gradient(rows, name):
            rows, low = _DownProjection.apply(rows, self.lora_A[name].weight)
        else:
            low = self.lora_A[name](self.lora_dropout[name](rows))
        output = self.base_layer(rows)
        up = self.lora_B[name].weight.to(output.dtype)
        if torch.compiler.is_compiling():  # a Function that works in place would break the graph
            return torch.addmm(output, low, up.T, alpha=self.scaling[name]).unflatten(0, x.shape[:-1])
        return _AddUpProjection.apply(output, low, up, self.scaling[name]).unflatten(0, x.shape[:-1])

    def _can_fuse_gradient(self, rows: Tensor, name: str) -> bool:
        down = self.lora_A[name]
        device = rows.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else rows.dtype
        has_dropout = self.lora_dropout[name].training and not isinstance(self.lora_dropout[name], nn.Identity)
        has_hooks = forward_pre_hooks(down) or forward_hooks(down)
        return rows.requires_grad and rows.dtype == down.weight.dtype == dtype and not has_dropout and not has_hooks

    def _is_ordinary(self, x: Tensor) -> bool:
        if self.disable_adapters or self.merged or self.lora_variant or list(self.lora_B) != self.active_adapters:
            return False
        up, *others = self.lora_B.values()
        # ZeRO-3 and tensor parallelism shard a layer with hooks.
        is_sharded = forward_hooks(self.base_layer) or forward_pre_hooks(up)
        is_cast = x.dtype == up.weight.dtype or torch.is_autocast_enabled(x.device.type)
        return is_cast and x.ndim > 1 and up.bias is None and not others and not is_sharded


class _DownProjection(torch.autograd.Function):
    """Returns `x` for the base layer, and `x @ down.T` for the adapter.

    The backward pass adds the adapter's input gradient in place to the base layer's input gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, down)
        return x.view_as(x), matmul(x, down.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        x, down = ctx.saved_tensors
        d_x, d_low = upstream
        d_down = matmul(d_low.T, x) if ctx.needs_input_grad[1] else None
        return d_x.addmm_(d_low, down), d_down


class _AddUpProjection(torch.autograd.Function):
    """Adds `scale * low @ up.T` into the base layer's output.

    Its matmuls have the rank as a matrix's first dimension, which is two to three times as fast on a CPU.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, low: Tensor, up: Tensor, scale: float) -> Tensor:
        by_rank = up.T.contiguous()
        ctx.save_for_backward(low, by_rank)
        ctx.scale = scale
        ctx.mark_dirty(output)
        return output.addmm_(low, by_rank, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        low, by_rank = ctx.saved_tensors
        (d_output,) = upstream
        d_low = matmul(d_output, by_rank.T).mul_(ctx.scale) if ctx.needs_input_grad[1] else None
        d_up = matmul(low.T, d_output).mul_(ctx.scale).T if ctx.needs_input_grad[2] else None
        return d_output, d_low, d_up, None


def accumulate_in_place(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            module.__class__ = AccumulatingLinear
