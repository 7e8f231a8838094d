"""Fakes of Liger's autograd functions and of our kernel, so that a step can be traced with no GPU, Liger or Triton.

Each has the name and the leading arguments of the real one. It allocates, copies, overwrites and saves the same
tensors, but computes nothing: in place of each Triton launch it calls `fused_kernel`, for the trace to charge.
"""

from typing import Any

import torch
from torch import Tensor

# An H100's count. In the backward pass, each multiprocessor sums its own share of a norm weight's gradient.
MULTIPROCESSORS = 132


@torch.library.custom_op("lit_llm::fused_kernel", mutates_args=())
def fused_kernel(reads: list[Tensor], writes: list[Tensor]) -> None:
    """One launch. Like Triton, it does not tell autograd what it overwrites."""


@fused_kernel.register_fake
def _(reads: list[Tensor], writes: list[Tensor]) -> None:
    return None


class LigerRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, casting: str, in_place: bool) -> Tensor:
        rows = _rows(x)
        output = torch.empty_like(rows)
        scale = rows.new_empty(len(rows), dtype=torch.float32)
        fused_kernel(reads=[rows, weight], writes=[output, scale])
        ctx.save_for_backward(rows, weight, scale)
        ctx.in_place = in_place
        return output.view(x.shape)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, scale = ctx.saved_tensors
        d_output = _rows(upstream[0])
        weight_trains = ctx.needs_input_grad[1]
        shares = [weight.new_empty(MULTIPROCESSORS, len(weight), dtype=torch.float32)] if weight_trains else []
        d_rows = d_output if ctx.in_place else torch.empty_like(d_output)
        fused_kernel(reads=[d_output, rows, weight, scale], writes=[d_rows, *shares])
        d_weight = shares[0].sum(dim=0).to(weight.dtype) if weight_trains else None
        return d_rows.view(upstream[0].shape), d_weight, None, None, None, None


class LigerSiLUMulFunction(torch.autograd.Function):
    """In the backward pass, the two inputs are overwritten with their gradients."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        inputs = [_rows(gate), _rows(up)]
        output = torch.empty_like(inputs[0])
        fused_kernel(reads=inputs, writes=[output])
        ctx.save_for_backward(*inputs)
        return output.view(gate.shape)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        fused_kernel(reads=[_rows(upstream[0]), gate, up], writes=[gate, up])
        return gate.view(upstream[0].shape), up.view(upstream[0].shape)


class LigerGELUMulFunction(LigerSiLUMulFunction):
    """It differs only in arithmetic."""


class LigerStridedRopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int, seq_dim: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated(query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_rotated(*upstream, *ctx.saved_tensors), None, None, None, None


def log_probs_in_place(
    output: Tensor, targets: Tensor, scale: float, cap: float | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The gradient takes a second pass over `output`."""
    log_probs = output.new_empty(len(targets), dtype=torch.float32)
    likeliest = torch.empty_like(targets)
    again = [output] if with_gradient else []
    fused_kernel(reads=[output, targets, *again], writes=[log_probs, likeliest, *again])
    return log_probs, likeliest == targets


def _rotated(*inputs: Tensor) -> tuple[Tensor, ...]:
    """New queries and keys, from queries, keys, cosines and sines. Only their last dimension must be contiguous."""
    reads = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs]
    writes = [tensor.new_empty(tensor.shape) for tensor in reads[:2]]
    fused_kernel(reads, writes)
    return tuple(writes)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])
