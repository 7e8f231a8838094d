"""Which groups are active in each period of a rotation. A period, or turn, is the steps between exchanges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lit_llm.seeds import derive
from lit_llm.terminal import counted

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# With a quarter, each step meets groups that have just entered and groups that are about to leave. Adam weighs a
# group's first steps far more than its last, and this evens that out over the data.
_CHURNS = (0.25, 0.5, 1.0)
_CYCLES = 4  # so that each group trains at high and at low rates of the schedule
_LONGEST_STAY = 50  # steps; by then Adam's moments have long settled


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


@dataclass(frozen=True)
class Pace:
    """Every `turn` steps, the share `churn` of the active set is exchanged."""

    turn: int
    churn: float

    def __str__(self) -> str:
        return f"{counted(self.turn, 'step')} a turn, with churn {self.churn:g}"


def pace_for(total_steps: float, schedule_for: Callable[[float], RotationSchedule], churn: float | None) -> Pace:
    """The pace that gives a run several cycles, or a short run at least one. A `churn` that is given is kept."""
    if churn is None:
        completing = (one for one in _CHURNS if schedule_for(one).periods_per_cycle <= total_steps)
        churn = next(completing, _CHURNS[-1])
    periods = schedule_for(churn).periods_per_cycle
    longest = max(int(_LONGEST_STAY * churn), 1)
    if not 1 < periods < math.inf:  # nothing is ever exchanged
        return Pace(longest, churn)
    return Pace(max(int(min(total_steps / (_CYCLES * periods), longest)), 1), churn)
