"""An RMS norm, a gated activation and RoPE for fp32 on a CPU, which read, write and keep less than autograd's would."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class RMSNorm(torch.autograd.Function):
    """`weight * x / sqrt(mean(x²) + eps)`, over the last dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        d_output = upstream[0].contiguous()
        # The layer norm's kernel does this in one pass, given a mean of 0, but for a term that centres the gradient.
        wanted = [True, ctx.needs_input_grad[1], False]
        scale = scale.contiguous()
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_output, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return d_x.addcmul_(d_output @ weight[:, None], scale, value=1 / len(weight)), d_weight, None


class SwiGLU(torch.autograd.Function):
    """`silu(gate) * up`. In the backward pass, the two inputs are overwritten with their gradients."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (saved.detach() for saved in ctx.saved_tensors)
        d_gate = torch.ops.aten.silu_backward(up.mul_(upstream[0]), gate, grad_input=up)
        return d_gate, F.silu(gate, inplace=True).mul_(upstream[0])


class Rope(torch.autograd.Function):
    """`x * cos + rotate_half(x) * sin`, for angles that do not train."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin.chunk(2, -1), sign=1)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(upstream[0], cos, sin.chunk(2, -1)[::-1], sign=-1), None, None


def _rotated(x: Tensor, cos: Tensor, sin_halves: tuple[Tensor, ...], sign: int) -> Tensor:
    first_sin, second_sin = sin_halves
    output = x * cos
    first, second = x.chunk(2, -1)
    first_output, second_output = output.chunk(2, -1)
    first_output.addcmul_(second, first_sin, value=-sign)
    second_output.addcmul_(first, second_sin, value=sign)
    return output
