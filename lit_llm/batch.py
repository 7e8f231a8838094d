"""Examples, batches and steps: all that data and model know of each other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHOSEN = 0
REJECTED = 1


@dataclass(frozen=True)
class BatchSpec:
    """All that the data knows of the model and the strategy.

    Attributes:
        prefix_trees: Whether the model takes a prefix tree. If not, it gets each sequence as transformers would.
        keeps_all_tokens: Keep a sequence's last token, which predicts nothing, because a router loss counts it.
        token_budget: Most tokens in a micro-batch, after sharing.
        budget_overflow: Factor by which a micro-batch may exceed its budget to avoid recomputing a shared prefix.
        data_rank: This process's place among the `data_ranks` that get different examples.
        lockstep: Whether all ranks must call the model equally often, as they must if it is sharded.
    """

    prefix_trees: bool
    keeps_all_tokens: bool
    token_budget: int
    budget_overflow: int
    data_rank: int
    data_ranks: int
    pipeline_stages: int
    lockstep: bool
    device: torch.device


@dataclass(frozen=True, eq=False)
class Tokens:
    """One token sequence. `loss_mask[i]` says that `ids[i]` is a target, which the first token never is."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    side: int = CHOSEN


@dataclass(frozen=True, eq=False)
class Example:
    """One unit of training: a chat, a window of text or a pair, whose chosen sequences come first.

    A row that is labelled bad has only a rejected side. Every sequence has at least one target token. `index` is the
    example's place in its split.
    """

    sequences: tuple[Tokens, ...]
    index: int = 0
    frames: Tensor | None = None  # [frames, width] what the negative ids of its sequences stand for, in order

    @property
    def side(self) -> int:
        """REJECTED for a row that is labelled bad, and CHOSEN for any other."""
        return self.sequences[0].side


class Segment(NamedTuple):
    """Tokens `start` to `end` of a batch, which continue the segment numbered `parent`, or begin a sequence (-1)."""

    start: int
    end: int
    parent: int


@dataclass
class Batch:
    """One micro-batch: a prefix tree of sequences, laid out depth first in one row with no padding.

    A token attends to the earlier tokens of its segment and to all of that segment's ancestors. One hidden state
    at a fork predicts several targets, so targets are listed apart from tokens.
    """

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] each token's place in its own sequence
    segments: tuple[Segment, ...]
    targets: Tensor  # [targets] the ids to predict
    logit_indices: Tensor  # [targets] the token whose hidden state predicts each target
    example_ids: Tensor  # [targets] the example that each target belongs to, counted within the batch
    sides: Tensor  # [targets] CHOSEN or REJECTED
    indices: Tensor  # [examples] `Example.index`
    leaves: tuple[tuple[int, int], ...] = ()  # for each sequence, its last segment and its example
    frames: Tensor | None = None  # [frames, width] feature rows, each of which takes one token's place
    frame_places: Tensor | None = None  # [frames] those tokens
    is_dummy: bool = False  # keeps an idle rank in time with the others, and counts for nothing
    dummy_rows: int = 0  # likewise, on the plain path: how many more sequences the busiest rank has in this micro-batch

    def by_side(self, values: Tensor) -> Tensor:
        """[examples, 2]: the sums of `values` [targets] over each example's chosen side, and over its rejected one."""
        # In fp64, as the order of a sum varies, and margins are small differences of long sums.
        precise = torch.float32 if values.device.type == "mps" else torch.float64
        sums = values.new_zeros(2 * len(self.indices), dtype=precise)
        return sums.index_add(0, 2 * self.example_ids + self.sides, values.to(precise)).view(-1, 2).float()

    @property
    def has_side(self) -> Tensor:
        """[examples, 2]: whether each has a chosen side, and a rejected one. A labelled row has one of them."""
        return self.by_side(torch.ones_like(self.targets)) > 0

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **changed)


@dataclass
class Step:
    """One rank's part of an optimizer step, with the totals of the whole step over all ranks."""

    micro_batches: list[Batch]
    examples: int
    tokens: int  # before sharing
    target_tokens: int  # on the chosen side, which in SFT is the only one
    source: str | None = None  # in evaluation, where a step never mixes sources

    def to(self, device: torch.device) -> Self:
        # Lightning passes `non_blocking` only to bare tensors, so a step must choose it for itself.
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def tensors(self) -> list[Tensor]:
        """The tensors of all micro-batches, in the order in which `map` visits them."""
        return [value for batch in self.micro_batches for value in vars(batch).values() if isinstance(value, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, micro_batches=[batch.map(change) for batch in self.micro_batches])
