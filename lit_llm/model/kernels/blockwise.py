"""Tree attention for layers that no flash kernel supports: a block of queries at a time, recomputed for backward.

Depth first, a span of the row sees only itself and the ancestors of its first token. So a block needs those keys
once, however many branches it holds, and the number of blocks does not depend on the tree's depth.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from lit_llm.model.tree import AttentionSpec, TokenIndex, Tree, add_at, take

# The most queries, and scores over all heads, in a block. A GPU needs few launches, and a CPU little masked work.
_GPU_QUERIES = 1024
_GPU_SCORES = 2**26
_CPU_QUERIES = 192
_CPU_SCORES = 2**23


@dataclass(frozen=True)
class Block:
    """Adjacent queries, and all the keys that any of them sees.

    Attributes:
        layout: [row's tokens, 3] each token's index, the end of its subtree, and its position in its sequence.
    """

    queries: slice
    keys: TokenIndex
    layout: Tensor
    window: int | None

    def visible(self) -> Tensor:
        """[queries, keys]. Not cached, since all blocks' masks together would be quadratic."""
        query_index, _, query_position = self.layout[self.queries, :, None].unbind(1)
        key_index, key_subtree_end, key_position = take(self.layout, self.keys).unbind(1)
        visible = (key_index <= query_index) & (query_index < key_subtree_end)
        if self.window is not None:
            visible &= query_position < key_position + self.window
        return visible


def blocks(tree: Tree, window: int | None, heads: int) -> list[Block]:
    """Blocks that cover each query once."""
    max_queries = _CPU_QUERIES if tree.uses_cpu_kernels else _GPU_QUERIES
    max_scores = _CPU_SCORES if tree.uses_cpu_kernels else _GPU_SCORES
    layout = tree.plan(_layout)
    starts = [segment.start for segment in tree.segments]
    tokens = tree.segments[-1].end

    found = []
    start = 0
    while start < tokens:
        earlier = _earlier_keys(tree, starts, range(start, start + max_queries), window)
        max_keys = max_queries + sum(map(len, earlier))
        size = max(1, min(max_queries, max_scores // (heads * max_keys)))
        stop = min(start + size, tokens)
        last_start = starts[bisect_right(starts, stop) - 1]
        if stop < tokens and last_start > start + size // 2:  # then the next block needs fewer earlier keys
            stop = last_start
        queries = range(start, stop)
        keys = tree.select([*_earlier_keys(tree, starts, queries, window), queries])
        found.append(Block(slice(start, stop), keys, layout, window))
        start = stop
    return found


def _earlier_keys(tree: Tree, starts: list[int], queries: range, window: int | None) -> list[range]:
    """The keys before `queries` that any of them sees. A later branch's window may reach the furthest back."""
    numbers = range(bisect_right(starts, queries[0]) - 1, bisect_right(starts, queries[-1]))
    seen = [span for number in numbers for span in tree.context(number, max(starts[number], queries[0]), window)]
    keys = []
    covered = 0
    for span in sorted(seen, key=lambda span: span.start):
        new = range(max(span.start, covered), min(span.stop, queries[0]))
        if new:
            keys.append(new)
            covered = new.stop
    return keys


def _layout(tree: Tree) -> Tensor:
    lengths = [len(span) for span in tree.spans]
    index = np.arange(sum(lengths))
    shifts = [position - span.start for position, span in zip(tree.positions, tree.spans, strict=True)]
    columns = [index, np.repeat(tree.subtree_ends, lengths), index + np.repeat(shifts, lengths)]
    return tree.upload(torch.tensor(np.stack(columns, axis=1), dtype=torch.int32))


class Blockwise(torch.autograd.Function):
    """From `query`, `key` and `value` [tokens, heads, width], and `sinks` [heads], to [tokens, heads, value width]."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[Block],
        spec: AttentionSpec,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.blocks = blocks
        ctx.spec = spec
        ctx.cpu_rng_state = torch.get_rng_state() if spec.dropout else None
        ctx.rng_devices, ctx.rng_states = get_device_states(query) if spec.dropout else ([], [])
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for block in blocks:
            inputs = query[block.queries], take(key, block.keys), take(value, block.keys)
            output[block.queries] = _attend(*inputs, sinks, block, spec)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_key = torch.zeros_like(key, dtype=torch.float32)
        d_value = torch.zeros_like(value, dtype=torch.float32)
        d_sinks = None
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()
            d_sinks = torch.zeros_like(sinks)

        with torch.random.fork_rng(ctx.rng_devices, enabled=ctx.spec.dropout > 0, device_type=query.device.type):
            if ctx.spec.dropout:  # draw the forward pass's dropout masks again
                torch.set_rng_state(ctx.cpu_rng_state)
                set_device_states(ctx.rng_devices, ctx.rng_states, device_type=query.device.type)
            for block in ctx.blocks:
                parts = query[block.queries], take(key, block.keys), take(value, block.keys)
                q, k, v = (part.detach().requires_grad_() for part in parts)
                with torch.enable_grad():
                    output = _attend(q, k, v, sinks, block, ctx.spec)
                inputs = (q, k, v) if sinks is None else (q, k, v, sinks)
                gradients = torch.autograd.grad(output, inputs, upstream[0][block.queries])
                d_query[block.queries] = gradients[0]
                add_at(d_key, block.keys, gradients[1])
                add_at(d_value, block.keys, gradients[2])
                if d_sinks is not None:
                    d_sinks += gradients[3]
        return d_query, d_key, d_value, d_sinks, None, None  # autograd casts each to its input's dtype


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, block: Block, spec: AttentionSpec
) -> Tensor:
    query, key, value = (part.transpose(0, 1) for part in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):  # as in backward, which runs outside autocast
        # SDPA may choose another kernel once gradients are wanted, and that one would drop other weights.
        if spec.softcap is None and sinks is None and not spec.dropout:
            output = _sdpa(query, key, value, block.visible(), spec.scale)
        else:
            output = _explicit(query, key, value, sinks, block.visible(), spec)
    return output.transpose(0, 1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float) -> Tensor:
    group = len(query) // len(key)
    if group > 1:  # the CUDA kernel that takes masks and fp32 does not support grouped heads
        key = key.repeat_interleave(group, dim=0)
        value = value.repeat_interleave(group, dim=0)
    return F.scaled_dot_product_attention(query[None], key[None], value[None], visible, scale=scale)[0]


def _explicit(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, visible: Tensor, spec: AttentionSpec
) -> Tensor:
    """Attention written out, on [heads, tokens, width]. The heads of a group share one matmul with their keys."""
    heads, queries, width = query.shape
    raw_scores = torch.baddbmm(  # scaled before they are rounded, or fp16 could overflow
        query.new_empty(()), query.reshape(len(key), -1, width), key.mT, beta=0, alpha=spec.scale / (spec.softcap or 1)
    )
    scores = raw_scores.view(heads, queries, -1).float()
    if spec.softcap is not None:
        scores = scores.tanh()
    scores = torch.where(visible, 0.0, -torch.inf).add(scores, alpha=spec.softcap or 1)

    weights = F.dropout(scores.softmax(-1).to(value.dtype), spec.dropout)
    output = (weights.view_as(raw_scores) @ value).view(heads, queries, -1)
    if sinks is None:
        return output
    kept = (scores.logsumexp(-1) - sinks[:, None]).sigmoid()  # the share of the softmax that the sink leaves
    return (output * kept[..., None]).to(output.dtype)
