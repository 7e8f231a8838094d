"""A micro-batch's prefix tree as attention sees it, and the settings of a layer's attention."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_llm.batch import Segment

# On a GPU, "sdpa" goes block by block. "blocks" does so on any device, so that a trace on a CPU makes the same calls.
Kernel = Literal["varlen", "sdpa", "blocks"]

TokenIndex = slice | Tensor  # some of the row's tokens: a slice if they are adjacent, and otherwise their indices

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and settings of one layer's attention.

    Attributes:
        window: How many keys a query sees, counting its own. None is all of them.
    """

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    has_sinks: bool = False


class Tree:
    """A micro-batch's segments, and what the kernels derive from them once for all layers.

    Attributes:
        positions: For each segment, the position of its first token in its own sequence.
        subtree_ends: For each segment, where in the row its last descendant ends. The layout is depth first, so a key
            is seen by exactly the queries from itself up to there.
        longest: The length of the longest sequence.
        uses_cpu_kernels: False for "varlen" on any device, so that a trace on a CPU makes the calls of a GPU.
        specs: The spec of each layer that has run so far, for the self-check.
    """

    def __init__(self, segments: tuple[Segment, ...], device: torch.device, kernel: Kernel = "sdpa") -> None:
        self.segments = segments
        self.device = device
        self.kernel = kernel
        self.uses_cpu_kernels = kernel == "sdpa" and device.type == "cpu"
        self.specs: list[AttentionSpec] = []
        self.spans = [range(segment.start, segment.end) for segment in segments]

        self.positions: list[int] = []
        for _, _, parent in segments:
            self.positions.append(self.length_through(parent) if parent >= 0 else 0)
        self.longest = max(map(self.length_through, range(len(segments))))

        self.subtree_ends = [segment.end for segment in segments]
        for number, (_, _, parent) in reversed(list(enumerate(segments))):
            if parent >= 0:
                self.subtree_ends[parent] = max(self.subtree_ends[parent], self.subtree_ends[number])
        self._plans: dict[Hashable, Any] = {}

    def length_through(self, number: int) -> int:
        """The length of the sequence that ends with this segment."""
        return self.positions[number] + len(self.spans[number])

    def context(self, number: int, token: int, window: int | None) -> list[range]:
        """The earlier tokens that `token`, of the segment with this number, attends to. In the row's order."""
        wanted = (window or self.longest) - 1
        spans = []
        span = range(self.segments[number].start, token)
        while True:
            spans.append(span[max(len(span) - wanted, 0) :])
            wanted -= len(spans[-1])
            number = self.segments[number].parent
            if number < 0 or not wanted:
                return spans[::-1]
            span = self.spans[number]

    def plan(self, make: Callable[..., Plan], *settings: Hashable) -> Plan:
        """`make(self, *settings)`, computed once for all layers."""
        key = (make, *settings)
        if key not in self._plans:
            self._plans[key] = make(self, *settings)
        return self._plans[key]

    def select(self, spans: Iterable[range]) -> TokenIndex:
        """The tokens of `spans`, in that order, as an index into the row."""
        merged: list[range] = []
        for span in filter(None, spans):
            if merged and merged[-1].stop == span.start:
                merged[-1] = range(merged[-1].start, span.stop)
            else:
                merged.append(span)
        if len(merged) == 1:
            return slice(merged[0].start, merged[0].stop)
        return self.upload(torch.tensor(np.concatenate([np.arange(span.start, span.stop) for span in merged])))

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it, which takes pinned memory."""
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def gathered(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple:
        """Context-parallel hook: all-to-all from sequence-sharded to head-sharded q, k and v. A no-op here."""
        return query, key, value, sinks

    def returned(self, output: Tensor) -> Tensor:
        """Context-parallel hook: the reverse all-to-all, for the output."""
        return output


def take(tensor: Tensor, tokens: TokenIndex) -> Tensor:
    """The rows of `tensor` [tokens, ...]: a view for a slice, and otherwise a copy."""
    return tensor[tokens] if isinstance(tokens, slice) else tensor.index_select(0, tokens)


def add_at(total: Tensor, tokens: TokenIndex, part: Tensor) -> None:
    """Add `part` to these rows of `total`. An index may repeat."""
    if isinstance(tokens, slice):
        total[tokens].add_(part)
    else:
        total.index_add_(0, tokens, part.to(total.dtype))
