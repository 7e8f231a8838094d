"""Tree attention on a CPU, with no mask and no copy of an ancestor's keys.

Depth first, the tokens that see a run of keys are the run itself and the stretch of the row that follows it up to the
end of its subtree. That is one causal call. The calls' outputs are then averaged by their shares of each softmax.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lit_llm.batch import Segment

# SDPA's own kernels. Only under these names do they give and take the log of the softmax's denominator.
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# They skip the hidden half of a triangle only in blocks of 512 keys, so a shorter segment is worth cutting up.
_RUN, _LONG = 192, 1024

Run = tuple[slice, slice]  # some keys, and the queries that see them


def runs_of(segments: Sequence[Segment]) -> list[Run]:
    reach = [segment.end for segment in segments]
    for number, segment in reversed(list(enumerate(segments))):
        if segment.parent >= 0:
            reach[segment.parent] = max(reach[segment.parent], reach[number])
    runs = []
    for (start, end, _), last in zip(segments, reach, strict=True):
        count = 1 if end - start > _LONG else -(-(end - start) // _RUN)
        cuts = [start + (end - start) * number // count for number in range(count + 1)]
        runs += [(slice(first, stop), slice(first, last)) for first, stop in pairwise(cuts)]
    return runs


class Cascade(torch.autograd.Function):
    """From `query`, `key` and `value` [1, heads, tokens, width] in fp32, to [1, tokens, heads, width]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: list[Run], scale: float) -> Tensor:
        result = query.new_empty(query.transpose(1, 2).shape)
        output, log_total = result.transpose(1, 2), query.new_empty(query.shape[:3])
        done = 0
        for keys, seers in runs:
            part, log_share = _forward(query[:, :, seers], key[:, :, keys], value[:, :, keys], 0.0, True, scale=scale)
            if seers.start >= done:  # the first keys of a tree
                output[:, :, seers], log_total[:, :, seers], done = part, log_share, seers.stop
            else:
                so_far = log_total[:, :, seers]
                output[:, :, seers].lerp_(part, (log_share - so_far).sigmoid_()[..., None])
                torch.logaddexp(so_far, log_share, out=so_far)
        ctx.save_for_backward(query, key, value, result, log_total)
        ctx.runs, ctx.scale = runs, scale
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, log_total = ctx.saved_tensors
        d_output, output = upstream[0].transpose(1, 2), result.transpose(1, 2)
        d_query, d_key, d_value = torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
        for keys, seers in ctx.runs:
            # Given the whole output and total, the kernel finds these keys' true weights.
            inputs = query[:, :, seers], key[:, :, keys], value[:, :, keys]
            part, d_key[:, :, keys], d_value[:, :, keys] = _backward(
                d_output[:, :, seers], *inputs, output[:, :, seers], log_total[:, :, seers], 0.0, True, scale=ctx.scale
            )
            d_query[:, :, seers].add_(part)
        return d_query, d_key, d_value, None, None
