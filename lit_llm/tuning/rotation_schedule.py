"""Which groups are active at each turn of a rotation. That depends on their sizes and the seed, and nothing else."""

import math
from collections.abc import Sequence

import numpy as np

from lit_llm.seeds import derive


class RotationSchedule:
    """A window that slides round a ring of the groups, so that each is visited once a cycle.

    The ring has the groups in order of depth, with a seeded start and direction. Neighbours are thus active together,
    and on average the backward pass stops halfway down.
    """

    def __init__(self, sizes: Sequence[int], budget: int, churn: float, seed: int) -> None:
        ring = np.roll(np.arange(len(sizes)), derive(seed, "rotation", "start") % len(sizes))
        self._ring = ring[:: 1 if derive(seed, "rotation", "direction") % 2 else -1].tolist()
        self._sizes, self._budget, self._churn = sizes, budget, churn
        self._windows = [self._filled(0, 0)]  # as places on the ring, counted on through the cycles
        self.moves = churn > 0 and len(self._windows[0]) < len(sizes)

    def active(self, turn: int) -> set[int]:
        return {self._ring[place % len(self._ring)] for place in self._window(turn)}

    def coverage(self, turn: int) -> float:
        """The share of the weights that have been active by now."""
        return self._size(range(min(self._window(turn).stop, len(self._ring)))) / sum(self._sizes)

    @property
    def in_a_cycle(self) -> float:
        """The turns that it takes until every group has been active."""
        turns = 1
        while self.coverage(turns - 1) < 1:
            if not self.moves:
                return math.inf
            turns += 1
        return turns

    def _window(self, turn: int) -> range:
        while self.moves and len(self._windows) <= turn:
            self._windows.append(self._next(self._windows[-1]))
        return self._windows[turn if self.moves else 0]

    def _next(self, window: range) -> range:
        """The oldest groups leave: the share that churn asks for, and as many more as the next group needs."""
        start, due = window.start, self._churn * self._size(window)
        while self._size(range(window.start, start)) < due or self._size(range(start, window.stop + 1)) > self._budget:
            start += 1
        return self._filled(start, window.stop)

    def _filled(self, start: int, stop: int) -> range:
        while stop - start < len(self._ring) and self._size(range(start, stop + 1)) <= self._budget:
            stop += 1
        return range(start, stop)

    def _size(self, places: range) -> int:
        return sum(self._sizes[self._ring[place % len(self._ring)]] for place in places)
