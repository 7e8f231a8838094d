"""Log-probs of the scored tokens, a chunk at a time, so that memory never grows with tokens times vocabulary."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_llm.model.kernels.cpu_matmul import matmul

# Logits in a chunk. A GPU needs larger products to be kept busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


class Scores(NamedTuple):
    log_probs: Tensor  # [scored] in fp32, or their sum where only that was asked for
    correct: Tensor  # [scored] whether the target is the likeliest token


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output: `cap * tanh(scale * x / cap)`, or with no cap `scale * x`.

    Attributes:
        chunk_logits: How many logits are made at a time. With None, the device's `CHUNK_LOGITS`.
    """

    vocabulary: int
    scale: float = 1.0
    cap: float | None = None
    chunk_logits: int | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def chunk_size(device: torch.device, vocabulary: int, chunk_logits: int | None = None) -> int:
    """Tokens in a chunk."""
    logits = chunk_logits or CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["cpu"])
    return max(logits // vocabulary, 1)


def from_logits(logits: Tensor, targets: Tensor) -> Scores:
    """Score `targets` [scored] by `logits` [scored, vocabulary]."""
    log_probs = logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return Scores(log_probs, logits.argmax(-1) == targets)


def from_hidden(hidden: Tensor, targets: Tensor, head: nn.Module, logit_map: LogitMap, summed: bool) -> Scores:
    """Score `targets` [scored] by `hidden` [scored, width]. With `summed`, give only the log-probs' sum."""
    size = chunk_size(hidden.device, logit_map.vocabulary, logit_map.chunk_logits)
    head_learns = torch.is_grad_enabled() and any(weight.requires_grad for weight in head.parameters())
    if type(head) is nn.Linear and (summed or not head_learns):
        settings = logit_map, size, summed, torch.is_grad_enabled()
        return Scores(*_OnePass.apply(hidden, head.weight, head.bias, targets, *settings))

    # An adapted head, or one that learns from tokens of unequal weight, makes each chunk again going backward.
    # It goes round the head's hooks, since ranks have different numbers of chunks and those hooks may communicate.
    def score(states: Tensor, ids: Tensor) -> Scores:
        return from_logits(logit_map(head.forward(states)), ids)

    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
    log_probs, correct = (torch.cat(parts) for parts in zip(*scores, strict=True))
    return Scores(log_probs.sum() if summed else log_probs, correct)


class _OnePass(torch.autograd.Function):
    """Forms the gradients while a chunk's logits are at hand, so that the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_map: LogitMap,
        size: int,
        summed: bool,
        grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        d_hidden, d_weight, d_bias = gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed and grad_enabled else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        if torch.is_autocast_enabled(device := hidden.device.type):
            weight = weight.to(torch.get_autocast_dtype(device))
        log_probs = torch.empty_like(targets, dtype=torch.float32)
        correct = torch.empty_like(targets, dtype=torch.bool)
        bias = None if bias is None else bias.to(weight.dtype)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            states, ids = hidden[chunk].to(weight.dtype), targets[chunk, None]
            logits = logit_map(matmul(states, weight.T, bias))
            slope = None if logit_map.cap is None else 1 - (logits / logit_map.cap).square()
            highest, likeliest = logits.max(-1, keepdim=True)
            own = logits.sub_(highest).gather(1, ids)
            total = logits.exp_().sum(-1, keepdim=True)
            log_probs[chunk], correct[chunk] = (own - total.log())[:, 0], (likeliest == ids)[:, 0]
            if all(gradient is None for gradient in gradients):
                del logits, slope
                continue

            # A log-prob's gradient at the logits is the one-hot target less the probabilities.
            d_logits = logits.mul_(-logit_map.scale / total).scatter_add_(1, ids, torch.full_like(own, logit_map.scale))
            d_logits = (d_logits if slope is None else d_logits.mul_(slope)).to(weight.dtype)
            if d_hidden is not None:
                d_hidden[chunk] = matmul(d_logits, weight)
            if d_weight is not None and d_weight.dtype == weight.dtype:
                d_weight.addmm_(d_logits.T, states)
            elif d_weight is not None:
                d_weight += d_logits.T @ states
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del logits, slope, d_logits  # before the next chunk's are made
        ctx.gradients = gradients
        ctx.mark_non_differentiable(correct)
        return log_probs.sum() if summed else log_probs, correct

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # One factor for a sum. Otherwise one for each token, and then only the hidden states have a gradient.
        factor = upstream[0][:, None] if upstream[0].ndim else upstream[0]
        gradients = [None if gradient is None else gradient.mul_(factor) for gradient in ctx.gradients]
        del ctx.gradients
        return *gradients, None, None, None, None, None
