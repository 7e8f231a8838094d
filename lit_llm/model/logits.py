"""Logits that are made a chunk of target tokens at a time, and losses over the whole vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_llm.model.scoring import ChunkedHead, LogitMap, chunk_size

# From the targets [chunk] and each model's logits [chunk, vocabulary] in fp32, which it may overwrite: the named values
# [chunk], of which one is `loss`. With the keyword `with_gradient`, also that loss's gradient by the first logits.
ChunkLoss = Callable[..., tuple[dict[str, Tensor], Tensor | None]]


@dataclass(frozen=True)
class LazyLogits:
    """A model's logits for a micro-batch's target tokens, as the head and its input `hidden` [targets, width]."""

    hidden: Tensor
    head: nn.Linear  # in a policy, perhaps within an adapter
    logit_map: LogitMap


def summed_over_chunks(loss: ChunkLoss, targets: Tensor, policy: LazyLogits, *frozen: LazyLogits) -> dict[str, Tensor]:
    """The sums of `loss`'s values over `targets`. Only the one named `loss` has a gradient, and only by the policy."""
    models = policy, *frozen
    logits_a_token = sum(model.logit_map.vocabulary for model in models)
    size = chunk_size(targets.device, logits_a_token, policy.logit_map.chunk_logits)
    chunks = [slice(start, start + size) for start in range(0, len(targets), size)]
    frozen_heads = [ChunkedHead(model.hidden, model.head.weight, model.head.bias) for model in frozen]

    def of_chunk(raw: Tensor, chunk: slice, with_gradient: bool) -> tuple[dict[str, Tensor], Tensor | None]:
        """The chunk's sums, and the loss's gradient by `raw`, the output of the policy's head."""
        logits = policy.logit_map(raw)
        slope = policy.logit_map.slope(logits) if with_gradient else None
        others = [model.logit_map(head.output(chunk)) for model, head in zip(frozen, frozen_heads, strict=True)]
        values, gradient = loss(targets[chunk], logits, *others, with_gradient=with_gradient)
        if gradient is not None and slope is not None:
            gradient.mul_(slope)
        return {name: value.sum(dtype=torch.float32) for name, value in values.items()}, gradient

    if type(policy.head) is nn.Linear:
        return _with_plain_head(policy, chunks, of_chunk)
    return _total([_with_adapted_head(policy, chunk, of_chunk) for chunk in chunks])


def _with_plain_head(policy: LazyLogits, chunks: list[slice], of_chunk: Callable) -> dict[str, Tensor]:
    """Forms the gradients while a chunk's logits are in memory, so that the backward pass only scales them."""
    head = ChunkedHead(policy.hidden, policy.head.weight, policy.head.bias, with_gradients=torch.is_grad_enabled())
    parts = []
    with torch.no_grad():
        for chunk in chunks:
            sums, gradient = of_chunk(head.output(chunk), chunk, head.has_gradients)
            if gradient is not None:
                head.add_gradients(chunk, gradient)
            del gradient  # freed before the next chunk is computed
            parts.append(sums)
    total = _total(parts)
    return total | {"loss": _KnownGradients.apply(total["loss"], head.gradients, *head.inputs)}


def _with_adapted_head(policy: LazyLogits, chunk: slice, of_chunk: Callable) -> dict[str, Tensor]:
    """The backward pass recomputes the chunk. The head's hooks are bypassed, as in `scoring.from_hidden`."""

    def sums_of(states: Tensor) -> dict[str, Tensor]:
        raw = policy.head.forward(states)
        sums, gradient = of_chunk(raw.detach().clone(), chunk, raw.requires_grad)
        if gradient is not None:
            linear = (raw * gradient).sum()  # has the loss's gradient, and is saved where the checkpoint can drop it
            sums["loss"] = sums["loss"] + (linear - linear.detach())
        return sums

    return checkpoint(sums_of, policy.hidden[chunk], use_reentrant=False)


def _total(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}


class _KnownGradients(torch.autograd.Function):
    """Gives a scalar the `gradients` by `inputs` that were worked out beside it."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(upstream[0]) for gradient in ctx.gradients]
        del ctx.gradients
        return None, None, *gradients
