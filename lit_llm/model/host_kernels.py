"""An RMS norm and a gated activation for fp32 on a CPU, which read, write and keep less than autograd's would."""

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
        (x, weight, scale), d_output = ctx.saved_tensors, upstream[0].contiguous()
        # The layer norm's kernel does this in one pass, given a mean of 0, but for a term that centres the gradient.
        wanted = [True, ctx.needs_input_grad[1], False]
        scale = scale.contiguous()
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_output, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return d_x.addcmul_(d_output @ weight[:, None], scale, value=1 / len(weight)), d_weight, None


class SwiGLU(torch.autograd.Function):
    """`silu(gate) * up`. Going backward, the two inputs are overwritten with their gradients."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (saved.detach() for saved in ctx.saved_tensors)
        d_gate = torch.ops.aten.silu_backward(up.mul_(upstream[0]), gate, grad_input=up)
        return d_gate, F.silu(gate, inplace=True).mul_(upstream[0])
