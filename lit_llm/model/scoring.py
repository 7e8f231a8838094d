"""Log-probs of the target tokens, a chunk at a time, so that memory never grows with tokens times vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_llm.model.kernels.accumulating import add_matmul
from lit_llm.model.kernels.cpu_matmul import matmul
from lit_llm.model.kernels.fusing import Fusing, log_prob_kernel

# Logits in a chunk. A GPU needs larger matmuls to be kept busy.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


class Scores(NamedTuple):
    log_probs: Tensor  # [targets] in fp32, or their sum where only that was asked for
    correct: Tensor  # [targets] whether the target is the likeliest token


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

    def slope(self, logits: Tensor) -> Tensor | float | None:
        """The derivative of `logits` by the head's output, or None where that is 1."""
        if self.cap is None:
            return None if self.scale == 1 else self.scale
        return (logits / self.cap).square_().sub_(1).mul_(-self.scale)


class ChunkedHead:
    """A linear head on `hidden` [targets, width], applied a chunk at a time and outside autograd.

    Attributes:
        gradients: By `hidden`, `weight` and `bias`, in fp32, summed so far. None for one that is not needed.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, needs_gradient: Sequence[bool] = (False,) * 3
    ) -> None:
        self.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), needs_gradient, strict=True)
        ]
        if torch.is_autocast_enabled(hidden.device.type):
            weight = weight.to(torch.get_autocast_dtype(hidden.device.type))
        self._hidden = hidden
        self._weight = weight
        self._bias = None if bias is None else bias.to(weight.dtype)

    def output(self, chunk: slice) -> Tensor:
        """[chunk, vocabulary]"""
        return matmul(self._hidden[chunk].to(self._weight.dtype), self._weight.T, self._bias)

    def add_gradients(self, chunk: slice, d_output: Tensor) -> None:
        d_hidden, d_weight, d_bias = self.gradients
        dtype = self._weight.dtype
        d_output = d_output.to(dtype)
        if d_hidden is not None:
            d_hidden[chunk] = matmul(d_output, self._weight)
        if d_weight is not None:
            add_matmul(d_weight, d_output.T, self._hidden[chunk].to(dtype))
        if d_bias is not None:
            d_bias += d_output.sum(0, dtype=torch.float32)


def chunk_size(device: torch.device, vocabulary: int, chunk_logits: int | None = None) -> int:
    """Tokens in a chunk."""
    logits = chunk_logits or CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["cpu"])
    return max(logits // vocabulary, 1)


def from_logits(logits: Tensor, targets: Tensor) -> Scores:
    """Score `targets` [targets] by `logits` [targets, vocabulary]."""
    log_probs = logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return Scores(log_probs, logits.argmax(-1) == targets)


def from_hidden(
    hidden: Tensor, targets: Tensor, head: nn.Module, logit_map: LogitMap, summed: bool, fusing: Fusing | None = None
) -> Scores:
    """Score `targets` [targets] by `hidden` [targets, width]. With `summed`, give only the log-probs' sum."""
    grad_enabled = torch.is_grad_enabled()
    head_trains = grad_enabled and any(weight.requires_grad for weight in head.parameters())
    if type(head) is nn.Linear and (summed or not head_trains):
        settings = logit_map, summed, grad_enabled, fusing
        return Scores(*_ChunkedLogProbs.apply(hidden, head.weight, head.bias, targets, *settings))

    # For an adapted head, or a head that trains on unequally weighted tokens, the backward pass recomputes each chunk.
    # The head's hooks are bypassed, since they may communicate and ranks have different numbers of chunks.
    def score(states: Tensor, ids: Tensor) -> Scores:
        return from_logits(logit_map(head.forward(states)), ids)

    size = chunk_size(hidden.device, logit_map.vocabulary, logit_map.chunk_logits)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks]
    log_probs, correct = (torch.cat(parts) for parts in zip(*scores, strict=True))
    return Scores(log_probs.sum() if summed else log_probs, correct)


class _ChunkedLogProbs(torch.autograd.Function):
    """Computes the gradients while a chunk's logits are in memory, so that the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_map: LogitMap,
        summed: bool,
        grad_enabled: bool,
        fusing: Fusing | None,
    ) -> tuple[Tensor, Tensor]:
        needs_gradient = [needed and grad_enabled for needed in ctx.needs_input_grad[:3]]
        head = ChunkedHead(hidden, weight, bias, needs_gradient)
        log_probs = torch.empty_like(targets, dtype=torch.float32)
        correct = torch.empty_like(targets, dtype=torch.bool)
        size = chunk_size(hidden.device, logit_map.vocabulary, logit_map.chunk_logits)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            scores, d_output = _scored(head.output(chunk), targets[chunk], logit_map, any(needs_gradient), fusing)
            log_probs[chunk], correct[chunk] = scores
            if d_output is not None:
                head.add_gradients(chunk, d_output)
            del d_output  # freed before the next chunk is computed
        ctx.gradients = head.gradients
        ctx.mark_non_differentiable(correct)
        return log_probs.sum() if summed else log_probs, correct

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # One factor for a sum. Otherwise one for each token, and then only the hidden states have a gradient.
        factor = upstream[0][:, None] if upstream[0].ndim else upstream[0]
        gradients = [None if gradient is None else gradient.mul_(factor) for gradient in ctx.gradients]
        del ctx.gradients
        return *gradients, None, None, None, None, None


def _scored(
    output: Tensor, targets: Tensor, logit_map: LogitMap, with_gradient: bool, fusing: Fusing | None
) -> tuple[Scores, Tensor | None]:
    """From the head's `output` [chunk, vocabulary], which it overwrites: the scores, and their gradient by `output`."""
    if kernel := log_prob_kernel(fusing):
        scores = Scores(*kernel(output, targets, logit_map.scale, logit_map.cap, with_gradient))
        return scores, output if with_gradient else None

    ids = targets[:, None]
    logits = logit_map(output)
    del output
    slope = None if logit_map.cap is None else 1 - (logits / logit_map.cap).square()
    highest, likeliest = logits.max(-1)
    target_logit = logits.sub_(highest[:, None]).gather(1, ids)
    total = logits.exp_().sum(-1, keepdim=True)
    scores = Scores((target_logit - total.log())[:, 0], likeliest == targets)
    if not with_gradient:
        return scores, None

    # A log-prob's gradient at the logits is the one-hot target minus the probabilities.
    d_logits = logits.mul_(-logit_map.scale / total)
    d_logits.scatter_add_(1, ids, torch.full_like(target_logit, logit_map.scale))
    return scores, d_logits if slope is None else d_logits.mul_(slope)
