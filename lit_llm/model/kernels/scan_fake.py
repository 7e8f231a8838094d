"""For dry runs, a stand-in for a fused chunked scan. It has that kernel's matmuls and tensors, and no meaning.

The kernels of flash-linear-attention and mamba-ssm keep their inputs, and one row of a chunk's scores for each token.
They write each chunk's state to memory, and compute the states again going backward.
"""

import math
from typing import Any

import torch
from torch import Tensor

_CHUNK = 64
_MATMULS_IN_BACKWARD = 3  # for each of the forward pass: its recomputation, and the gradients of its two factors


def traced_scan(sequences: int, initial: Tensor | None, value: Tensor, key: Tensor, *others: Tensor) -> Any:
    """The output, like `value` [rows, tokens, heads, width], and the final states of so many `sequences`."""
    return _TracedScan.apply(sequences, value, key, *others, *([] if initial is None else [initial]))


class _TracedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sequences: int, value: Tensor, key: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        scores = _chunk_matmuls(value, key)
        ctx.save_for_backward(scores, value, key, *others)
        final = value.new_empty(sequences, *value.shape[2:], key.shape[-1], dtype=torch.float32)
        return value.clone(), final

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        _, *inputs = ctx.saved_tensors
        for _ in range(_MATMULS_IN_BACKWARD):
            _chunk_matmuls(inputs[0], inputs[1])
        return None, *(one.clone() for one in inputs)


def _chunk_matmuls(value: Tensor, key: Tensor) -> Tensor:
    """Within each chunk, and between a chunk and its state. Gives the scores."""
    rows, tokens, heads, width = value.shape
    blocks = rows * math.ceil(tokens / _CHUNK) * heads
    keys = value.new_empty(blocks, _CHUNK, key.shape[-1])
    values = value.new_empty(blocks, _CHUNK, width)
    scores = keys @ keys.mT
    states = keys.mT @ (scores @ values)
    torch.baddbmm(scores @ values, keys, states)
    return scores
