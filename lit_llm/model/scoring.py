"""Log-probs of the target tokens, a chunk at a time, so that memory never grows with tokens times vocabulary."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_llm.model.kernels.accumulating import add_matmul
from lit_llm.model.kernels.cpu_matmul import matmul
from lit_llm.model.kernels.fusing import Fusing, log_prob_kernel
from lit_llm.model.sliced_weight import SlicedWeight, whole_and_slices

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
        inputs: `hidden`, `bias` and `weight`, and then the slices of a sliced weight.
        gradients: By each of the `inputs`, in fp32, summed so far. None for one that is not needed.
    """

    @torch.no_grad()
    def __init__(
        self, hidden: Tensor, weight: Tensor | SlicedWeight, bias: Tensor | None, with_gradients: bool = False
    ) -> None:
        weight, slices = whole_and_slices(weight)
        self.inputs = hidden, bias, weight, *(part for _, part in slices)
        self._rows = slice(None), *(rows for rows, _ in slices)
        self.gradients = [
            torch.zeros_like(one, dtype=torch.float32)
            if with_gradients and one is not None and one.requires_grad
            else None
            for one in self.inputs
        ]
        self.has_gradients = any(gradient is not None for gradient in self.gradients)
        if torch.is_autocast_enabled(hidden.device.type):
            weight = weight.to(torch.get_autocast_dtype(hidden.device.type))
        self._hidden = hidden
        self._weight = weight
        self._bias = None if bias is None else bias.to(weight.dtype)

    def output(self, chunk: slice) -> Tensor:
        """[chunk, vocabulary]"""
        return matmul(self._hidden[chunk].to(self._weight.dtype), self._weight.T, self._bias)

    def add_gradients(self, chunk: slice, d_output: Tensor) -> None:
        d_hidden, d_bias, *d_weights = self.gradients
        dtype = self._weight.dtype
        d_output = d_output.to(dtype)
        if d_hidden is not None:
            d_hidden[chunk] = matmul(d_output, self._weight)
        for rows, d_weight in zip(self._rows, d_weights, strict=True):
            if d_weight is not None:
                add_matmul(d_weight, d_output[:, rows].T, self._hidden[chunk].to(dtype))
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
    is_sliced = isinstance(getattr(head, "weight", None), SlicedWeight)
    head_trains = grad_enabled and (is_sliced or any(weight.requires_grad for weight in head.parameters()))
    if type(head) is nn.Linear and (summed or not head_trains):
        chunked = ChunkedHead(hidden, head.weight, head.bias, with_gradients=grad_enabled)
        return Scores(*_ChunkedLogProbs.apply(chunked, targets, logit_map, summed, fusing, *chunked.inputs))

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
        head: ChunkedHead,
        targets: Tensor,
        logit_map: LogitMap,
        summed: bool,
        fusing: Fusing | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        log_probs = torch.empty_like(targets, dtype=torch.float32)
        correct = torch.empty_like(targets, dtype=torch.bool)
        size = chunk_size(targets.device, logit_map.vocabulary, logit_map.chunk_logits)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            scores, d_output = _scored(head.output(chunk), targets[chunk], logit_map, head.has_gradients, fusing)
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
        return None, None, None, None, None, *gradients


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
