"""Which examples make each optimizer step. That depends on their lengths, the seed and the epoch, and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lit_llm.seeds import derive, permutation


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
    _latest: tuple[int, list[np.ndarray]] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.steps_per_epoch = len(self.epoch(0))

    def step(self, number: int) -> np.ndarray:
        """The examples of the step that follows `number` earlier ones."""
        epoch, index = divmod(number, self.steps_per_epoch)
        return self.epoch(epoch)[index]

    def epoch(self, number: int) -> list[np.ndarray]:
        if self._latest is None or self._latest[0] != number:
            steps = self._steps_by_tokens(number, self.batch_tokens) if self.batch_tokens else self._steps(number)
            self._latest = number, steps[: self.limit]
        return self._latest[1]

    def _steps(self, epoch: int) -> list[np.ndarray]:
        order, _ = self._slots(epoch, laid_out_for=epoch)
        return [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]

    def _steps_by_tokens(self, epoch: int, budget: int) -> list[np.ndarray]:
        # Lightning needs every epoch to have as many steps as the first, which a fresh shuffle would not give.
        # So later epochs keep the first one's cuts, swap examples between slots of one size, and reorder the steps.
        order, slot_sizes = self._slots(epoch, laid_out_for=0)
        reshuffle = self.shuffle and epoch > 0
        if reshuffle:
            ties = permutation(len(order), self.seed, "exchange", epoch)
            order[np.argsort(slot_sizes, kind="stable")] = order[np.lexsort((ties, slot_sizes))]
        steps = [order[start:end] for start, end in pairwise(cuts_by_tokens(slot_sizes, budget))]
        return [steps[i] for i in permutation(len(steps), self.seed, "steps", epoch)] if reshuffle else steps

    def _slots(self, epoch: int, laid_out_for: int) -> tuple[np.ndarray, np.ndarray]:
        """The examples of `epoch` in the slot order of `laid_out_for`, and each slot's most tokens in any epoch."""
        members = []
        longest = []
        start = 0
        for source, (size, weight) in enumerate(self.mix):
            copies, extra = divmod(max(round(size * weight), 1), size)
            whole = start + np.tile(np.arange(size), copies)
            members.append(whole)
            longest.append(whole)
            if extra:
                slots = _FractionalSlots(self.lengths[start : start + size], extra, derive(self.seed, "weight", source))
                in_file_order = np.argsort(slots.taken(laid_out_for))
                members.append(start + slots.taken(epoch)[in_file_order])
                longest.append(start + slots.longest()[in_file_order])
            start += size
        order = np.concatenate(members)
        slot_sizes = self.lengths[np.concatenate(longest)]
        shuffled = permutation(len(order), self.seed, "shuffle", laid_out_for) if self.shuffle else slice(None)
        return order[shuffled], slot_sizes[shuffled]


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
    before = np.concatenate([[0], np.cumsum(lengths)])
    cuts = [0]
    while cuts[-1] < len(lengths):
        fitting = int(np.searchsorted(before, before[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts
