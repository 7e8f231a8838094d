"""Attention as several calls of a fused kernel, each over some of the (query, key) pairs, merged by their LSEs.

The LSE is the log of a softmax's denominator. In the backward pass each call gets the merged output and LSE, from
which its kernel finds the true weights of its own keys. So only the inputs, the output and the LSE are saved.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lit_llm.model.tree import TokenIndex, add_at, take


class Call(Protocol):
    """One call of a kernel. Its tensors are [tokens, heads, width], and the LSE is [tokens, heads] in fp32."""

    @property
    def queries(self) -> TokenIndex: ...

    @property
    def keys(self) -> TokenIndex: ...

    @property
    def is_first(self) -> bool:
        """True if no earlier call has any of these queries, and False if earlier calls have all of them."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the LSE."""

    def backward(
        self, d_output: Tensor, inputs: Sequence[Tensor], output: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        """The gradients of `inputs`: the query, key and value."""


class Cascade(torch.autograd.Function):
    """From `query`, `key` and `value` [tokens, heads, width], and `sinks` [heads], to [tokens, heads, width]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: Sequence[Call], scale: float
    ) -> Tensor:
        output, lse = _merged(query, key, value, calls, scale)
        if sinks is not None:  # a sink is one more key, whose value is zero
            output.mul_((lse - sinks).sigmoid_()[..., None])
            lse = torch.logaddexp(lse, sinks.float())
        output = output.to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.calls = calls
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        d_output = upstream[0].contiguous()
        key_dtype = key.dtype if _is_one_plain_call(ctx.calls) else torch.float32
        totals = (_Sum(query, _sum_dtype(query, ctx.calls)), _Sum(key, key_dtype), _Sum(value, key_dtype))
        for call in ctx.calls:
            parts = call.backward(
                take(d_output, call.queries),
                inputs=_inputs(call, query, key, value),
                output=take(output, call.queries),
                lse=take(lse, call.queries),
                scale=ctx.scale,
            )
            for total, tokens, part in zip(totals, (call.queries, call.keys, call.keys), parts, strict=True):
                total.add(tokens, part)

        d_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks - lse).exp_()
            d_sinks = -(sink_weights * (d_output.float() * output).sum(-1)).sum(0)
        return *(total.tensor for total in totals), d_sinks, None, None  # autograd casts each to its input's dtype


def _merged(query: Tensor, key: Tensor, value: Tensor, calls: Sequence[Call], scale: float) -> tuple[Tensor, Tensor]:
    """The output and LSE over all calls."""
    dtype = _sum_dtype(query, calls)
    if _covers_all(calls[0].queries, query):
        output, lse = calls[0].forward(*_inputs(calls[0], query, key, value), scale)
        output = output.to(dtype)
        calls = calls[1:]
    else:
        output = torch.empty_like(query, dtype=dtype)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)

    for call in calls:
        part, part_lse = call.forward(*_inputs(call, query, key, value), scale)
        part = part.to(dtype)
        if not call.is_first:
            earlier_lse = take(lse, call.queries)
            share = (part_lse - earlier_lse).sigmoid_()[..., None]
            part = take(output, call.queries).lerp_(part, share.to(dtype))
            part_lse = torch.logaddexp(earlier_lse, part_lse)
        if call.is_first or not isinstance(call.queries, slice):  # a slice was merged in place
            output[call.queries] = part
        lse[call.queries] = part_lse
    return output, lse


class _Sum:
    """The gradient of `like`, summed over calls in `dtype`."""

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        self.like = like
        self.dtype = dtype
        self.tensor: Tensor | None = None

    def add(self, tokens: TokenIndex, part: Tensor) -> None:
        if self.tensor is None and _covers_all(tokens, self.like):
            self.tensor = part.to(self.dtype)
            return
        if self.tensor is None:
            self.tensor = torch.zeros_like(self.like, dtype=self.dtype)
        add_at(self.tensor, tokens, part)


def _inputs(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return take(query, call.queries), take(key, call.keys), take(value, call.keys)


def _sum_dtype(query: Tensor, calls: Sequence[Call]) -> torch.dtype:
    """For sums over a query's calls. A sum of two terms is rounded once in any case, so it needs no fp32 copy."""
    merges = [call for call in calls if not call.is_first]
    return query.dtype if len(merges) <= 1 else torch.float32


def _is_one_plain_call(calls: Sequence[Call]) -> bool:
    """Whether one call takes each key once, so that no key's gradient is a sum."""
    return len(calls) == 1 and isinstance(calls[0].keys, slice)


def _covers_all(tokens: TokenIndex, tensor: Tensor) -> bool:
    return isinstance(tokens, slice) and tokens == slice(0, len(tensor))
