"""Which examples make each optimizer step. That depends on their lengths, the seed and the epoch, and nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, overload

import numpy as np

from lit_llm.seeds import derive, permutation, shuffle


@dataclass(frozen=True, eq=False)
class Epoch(Sequence[np.ndarray]):
    """Steps, as slices of one array: a list of millions of arrays would take far more memory than their examples."""

    order: np.ndarray  # [slots] example indices
    bounds: np.ndarray  # [steps + 1] where in `order` each step starts, and where the last one ends

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | Self:
        if isinstance(index, slice):
            steps = range(len(self))[index]
            if steps.step != 1:
                raise ValueError("an epoch is sliced into consecutive steps only")
            return replace(self, bounds=self.bounds[steps.start : steps.start + len(steps) + 1])
        step = range(len(self))[index]
        return self.order[self.bounds[step] : self.bounds[step + 1]]

    @property
    def examples(self) -> np.ndarray:
        """Those of all the steps, in order."""
        return self.order[self.bounds[0] : self.bounds[-1]]

    def reordered(self, steps: np.ndarray) -> Self:
        sizes = np.diff(self.bounds)[steps]
        bounds = np.concatenate([[0], np.cumsum(sizes)])
        shifts = np.repeat(self.bounds[steps] - bounds[:-1], sizes)
        return replace(self, order=self.order[np.arange(len(shifts)) + shifts], bounds=bounds)


@dataclass
class Plan:
    """The steps of a run, as arrays of example indices.

    Attributes:
        lengths: Each example's tokens, before sharing.
        mix: For each source in turn, its number of examples and how often each occurs in an epoch.
        batch_size: Examples a step. Used when `batch_tokens` is None.
        batch_tokens: Most tokens a step. A longer example is a step by itself.
        limit: Most steps an epoch.
    """

    lengths: np.ndarray
    mix: Sequence[tuple[int, float]]
    batch_size: int
    batch_tokens: int | None
    shuffle: bool
    seed: int
    limit: int | None = None
    _latest: tuple[int, Epoch] | None = field(default=None, init=False, repr=False)

    @cached_property
    def steps_per_epoch(self) -> int:
        if self.batch_tokens:
            return len(self.epoch(0))
        slots = sum(_slot_count(size, weight) for size, weight in self.mix)
        return len(range(0, slots, self.batch_size)[: self.limit])

    def step(self, number: int) -> np.ndarray:
        """The examples of the step that follows `number` earlier ones."""
        epoch, index = divmod(number, self.steps_per_epoch)
        return self.epoch(epoch)[index]

    def epoch(self, number: int) -> Epoch:
        if self._latest is None or self._latest[0] != number:
            steps = self._steps_by_tokens(number, self.batch_tokens) if self.batch_tokens else self._steps(number)
            self._latest = number, steps[: self.limit]
        return self._latest[1]

    def _steps(self, epoch: int) -> Epoch:
        order = self._slots(lambda slots: slots.taken(epoch), laid_out_for=epoch)
        return Epoch(order, np.append(np.arange(0, len(order), self.batch_size), len(order)))

    def _steps_by_tokens(self, epoch: int, budget: int) -> Epoch:
        # Lightning needs every epoch to have as many steps as the first, which a fresh shuffle would not give.
        # So later epochs keep the first one's cuts, swap examples between slots of one size, and reorder the steps.
        slot_sizes = self.lengths[self._slots(_FractionalSlots.longest, laid_out_for=0)]
        bounds = np.array(cuts_by_tokens(slot_sizes, budget))
        order = self._slots(lambda slots: slots.taken(epoch), laid_out_for=0)
        if not self.shuffle or epoch == 0:
            return Epoch(order, bounds)
        ties = permutation(len(order), self.seed, "exchange", epoch)
        order[np.argsort(slot_sizes, kind="stable")] = order[np.lexsort((ties, slot_sizes))]
        return Epoch(order, bounds).reordered(permutation(len(bounds) - 1, self.seed, "steps", epoch))

    def _slots(self, fill: Callable[["_FractionalSlots"], np.ndarray], laid_out_for: int) -> np.ndarray:
        """The example in each slot, in the slot order of epoch `laid_out_for`. `fill` picks for fractional slots."""
        members = []
        start = 0
        for source, (size, weight) in enumerate(self.mix):
            copies, extra = divmod(_slot_count(size, weight), size)
            members += [np.arange(start, start + size)] * copies
            if extra:
                slots = _FractionalSlots(self.lengths[start : start + size], extra, derive(self.seed, "weight", source))
                in_file_order = np.argsort(slots.taken(laid_out_for))
                members.append(start + fill(slots)[in_file_order])
            start += size
        order = np.concatenate(members)
        if self.shuffle:
            shuffle(order, self.seed, "shuffle", laid_out_for)
        return order


def _slot_count(examples: int, weight: float) -> int:
    return max(round(examples * weight), 1)


class _FractionalSlots:
    """The `count` slots that a fractional weight adds. Different examples fill a slot in different epochs.

    Each slot draws from its own range of the examples sorted by length, so its size varies little between epochs.
    """

    def __init__(self, lengths: np.ndarray, count: int, seed: int) -> None:
        self.size = len(lengths)
        self.count = count
        self.seed = seed
        self.ranking = np.lexsort((permutation(self.size, seed), lengths))

    def taken(self, epoch: int) -> np.ndarray:
        return self._at((self.seed + epoch * self.count) % self.size)

    def longest(self) -> np.ndarray:
        return self._at(self.size - 1)

    def _at(self, offset: int) -> np.ndarray:
        return self.ranking[(np.arange(self.count) * self.size + offset) // self.count]


def cuts_by_tokens(lengths: np.ndarray, budget: int) -> list[int]:
    """The bounds of runs that each take as many of the next `lengths` as fit in `budget`, and at least one."""
    before = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
    cuts = [0]
    while cuts[-1] < len(lengths):
        fitting = int(before.searchsorted(before[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts
