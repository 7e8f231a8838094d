"""Which groups are active in each period of a rotation. A period is the steps between two exchanges."""

import math
from collections.abc import Sequence

import numpy as np

from lit_llm.seeds import derive

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class RotationSchedule:
    """A window that slides round a ring of the groups, so that each group is visited once a cycle.

    The ring has a seeded start and direction. Its groups are in order of depth, so that neighbours are active together;
    or with `spread` in an order that spreads every window evenly over the depth.
    """

    def __init__(self, sizes: Sequence[int], budget: int, churn: float, seed: int, spread: bool = False) -> None:
        self._sizes = sizes
        self._budget = budget
        self._churn = churn
        start = derive(seed, "rotation", "start") % len(sizes)
        direction = 1 if derive(seed, "rotation", "direction") % 2 else -1
        depths = np.arange(len(sizes))
        # The multiples of the golden ratio that fall in any arc of a circle are nearly evenly spaced.
        order = np.argsort(depths * _GOLDEN_RATIO % 1) if spread else depths
        self._ring = np.roll(order, start)[::direction].tolist()
        self._windows = [self._filled(0, 0)]  # by period; positions on the ring keep growing from cycle to cycle
        self._moves = churn > 0 and len(self._windows[0]) < len(sizes)

    def active(self, period: int) -> set[int]:
        return {self._ring[position % len(self._ring)] for position in self._window(period)}

    def coverage(self, period: int) -> float:
        """The share of the weights that have been active in this period or an earlier one."""
        return self._size(range(min(self._window(period).stop, len(self._ring)))) / sum(self._sizes)

    @property
    def periods_per_cycle(self) -> float:
        """The number of periods until every group has been active. It is infinite if that never happens."""
        periods = 1
        while self.coverage(periods - 1) < 1:
            if not self._moves:
                return math.inf
            periods += 1
        return periods

    def _window(self, period: int) -> range:
        while self._moves and len(self._windows) <= period:
            self._windows.append(self._next(self._windows[-1]))
        return self._windows[period if self._moves else 0]

    def _next(self, window: range) -> range:
        """The oldest groups leave: the share that churn asks for, and as many more as the next group needs."""
        start = window.start
        due = self._churn * self._size(window)
        while self._size(range(window.start, start)) < due or self._size(range(start, window.stop + 1)) > self._budget:
            start += 1
        return self._filled(start, window.stop)

    def _filled(self, start: int, stop: int) -> range:
        """The window, extended by as many of the following groups as the budget allows."""
        while stop - start < len(self._ring) and self._size(range(start, stop + 1)) <= self._budget:
            stop += 1
        return range(start, stop)

    def _size(self, positions: range) -> int:
        return sum(self._sizes[self._ring[position % len(self._ring)]] for position in positions)
