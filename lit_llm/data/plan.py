"""Which examples make each optimizer step. That depends on their lengths, the seed and the epoch, and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lit_llm.seeds import permutation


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
        epoch, place = divmod(number, self.steps_per_epoch)
        return self.epoch(epoch)[place]

    def epoch(self, number: int) -> list[np.ndarray]:
        if self._latest is None or self._latest[0] != number:
            steps = self._steps_by_tokens(number, self.batch_tokens) if self.batch_tokens else self._steps(number)
            self._latest = number, steps[: self.limit]
        return self._latest[1]

    def _steps(self, epoch: int) -> list[np.ndarray]:
        order = self._order(epoch)
        return [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]

    def _steps_by_tokens(self, epoch: int, budget: int) -> list[np.ndarray]:
        # Lightning needs every epoch to have as many steps as the first, which a fresh shuffle would not give.
        # So later epochs keep the first one's cuts, exchange examples of equal length, and reorder the steps.
        order = self._order(0)
        lengths = self.lengths[order]
        reshuffle = self.shuffle and epoch > 0
        if reshuffle:
            ties = permutation(len(order), self.seed, "exchange", epoch)
            order[np.argsort(lengths, kind="stable")] = order[np.lexsort((ties, lengths))]
        steps = [order[start:end] for start, end in pairwise(cuts_by_tokens(lengths, budget))]
        return [steps[i] for i in permutation(len(steps), self.seed, "steps", epoch)] if reshuffle else steps

    def _order(self, epoch: int) -> np.ndarray:
        """The epoch's examples. Those that a fractional weight adds take turns from one epoch to the next."""
        members, start = [], 0
        for source, (size, weight) in enumerate(self.mix):
            copies, extra = divmod(max(round(size * weight), 1), size)
            turns = np.arange(epoch * extra, (epoch + 1) * extra) % size
            added = np.sort(permutation(size, self.seed, "weight", source)[turns])
            members += [start + np.tile(np.arange(size), copies), start + added]
            start += size
        order = np.concatenate(members)
        return order[permutation(len(order), self.seed, "shuffle", epoch)] if self.shuffle else order


def cuts_by_tokens(lengths: np.ndarray, budget: int) -> list[int]:
    """The bounds of runs that each take as many of the next `lengths` as fit in `budget`, and at least one."""
    before = np.concatenate([[0], np.cumsum(lengths)])
    cuts = [0]
    while cuts[-1] < len(lengths):
        fitting = int(np.searchsorted(before, before[cuts[-1]] + budget, side="right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))
    return cuts
