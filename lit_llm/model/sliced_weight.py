"""A frozen embedding table or head whose gradient goes to some slices of its rows, and is never formed whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_llm.compat.tensor_subclass import map_instances

Slices = list[tuple[slice, Tensor]]  # a range of rows, and the tensor that takes their gradient


@dataclass(frozen=True, eq=False)
class SlicedWeight:
    """Takes the place of a module's `weight`. All values come from `whole`; the slices only receive gradients."""

    whole: Tensor
    slices: Slices

    def __getattr__(self, name: str) -> Any:
        """For `dtype`, `shape` and the like."""
        value = getattr(self.whole, name)
        is_computed = isinstance(value, Tensor) or callable(value)
        return getattr(self.dense(), name) if is_computed else value

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense()[index]

    def dense(self) -> Tensor:
        """An ordinary tensor, for the rare model that does more with the weight than look up and project."""
        dense = self.whole.clone()
        for rows, part in self.slices:
            dense[rows] += _zero_with_gradient(part).to(dense.dtype)
        return dense

    @classmethod
    def __torch_function__(cls, function: Callable, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.embedding:
            return _look_up(*args, **kwargs or {})
        if function is F.linear:
            return _project(*args, **kwargs or {})
        args, kwargs = map_instances(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs or {})


def whole_and_slices(weight: Tensor | SlicedWeight) -> tuple[Tensor, Slices]:
    return (weight.whole, weight.slices) if isinstance(weight, SlicedWeight) else (weight, [])


def _look_up(ids: Tensor, weight: SlicedWeight, padding_idx: int | None = None, **options: Any) -> Tensor:
    vectors = F.embedding(ids, weight.whole, padding_idx, **options)
    for rows, part in weight.slices:
        is_inside = (ids >= rows.start) & (ids < rows.stop)
        if padding_idx is not None:
            is_inside &= ids != padding_idx
        own = F.embedding((ids - rows.start).clamp(0, len(part) - 1), part)
        vectors = vectors + _zero_with_gradient(own.to(vectors.dtype) * is_inside[..., None])
    return vectors


def _zero_with_gradient(tensor: Tensor) -> Tensor:
    return tensor - tensor.detach()


def _project(x: Tensor, weight: SlicedWeight, bias: Tensor | None = None) -> Tensor:
    logits = F.linear(x, weight.whole, bias)
    for rows, part in weight.slices:
        logits = _ToSlice.apply(logits, x.detach(), part, rows)
    return logits


class _ToSlice(torch.autograd.Function):
    """Passes `logits` [..., vocabulary] on, and gives `part` the gradient of the head's `rows`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, x: Tensor, part: Tensor, rows: slice) -> Tensor:
        ctx.save_for_backward(x)
        ctx.rows = rows
        return logits.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        (d_logits,) = upstream
        d_part = d_logits[..., ctx.rows].flatten(0, -2).T @ x.flatten(0, -2).to(d_logits.dtype)
        return d_logits, None, d_part, None
