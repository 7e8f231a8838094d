"""A metric's value on some rows, and the confidence interval of the difference between two models on those rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

CONFIDENCE = 0.95
_RESAMPLES = 2000


def _ratio(sums: np.ndarray) -> float:
    return sums[0] / sums[1]


@dataclass(frozen=True, eq=False)
class Measurement:
    """A metric as a function of sums over rows, so that rows can be resampled.

    Attributes:
        terms: [rows, sums] Each row's part in each sum. All are 0 for a row that the metric does not apply to.
        of_sums: The metric. By default, the first sum over the second.
    """

    terms: np.ndarray
    of_sums: Callable[[np.ndarray], float] = _ratio

    @classmethod
    def mean(cls, values: Sequence[float | None]) -> Self:
        """Over the rows that have a value."""
        return cls(np.array([(0, 0) if value is None else (value, 1) for value in values], np.float64))

    @property
    def value(self) -> float:
        return float(self.of_sums(self.terms.sum(0)))

    @property
    def applies(self) -> np.ndarray:
        """[rows] Whether each counts."""
        return np.count_nonzero(self.terms, axis=1) > 0

    @property
    def is_yes_or_no(self) -> bool:
        return self.of_sums is _ratio and bool(np.isin(self.terms, (0, 1)).all())

    def of_row(self, row: int) -> float | None:
        return float(self.of_sums(self.terms[row])) if self.terms[row].any() else None


class Change(NamedTuple):
    """A run's value minus the base's, with its confidence interval."""

    value: float
    low: float
    high: float
    rows: int


def change_between(base: Measurement, run: Measurement) -> Change:
    """Both models answered the same rows, so the interval is a paired one."""
    counted = base.applies
    before = base.terms[counted]
    after = run.terms[counted]
    if base.is_yes_or_no and run.is_yes_or_no:
        low, high = _bonett_price(after[:, 0] - before[:, 0])
    else:
        draw = np.random.default_rng(0)
        resamples = (np.bincount(draw.integers(len(before), size=len(before))) for _ in range(_RESAMPLES))
        changes = [run.of_sums(one @ after[: len(one)]) - base.of_sums(one @ before[: len(one)]) for one in resamples]
        low, high = np.quantile(changes, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    value = run.value - base.value
    return Change(value, min(float(low), value), max(float(high), value), len(before))


def _bonett_price(changes: np.ndarray) -> tuple[float, float]:
    """For paired shares. Where all rows change alike, a bootstrap would be certain, however few they are."""
    rows = len(changes) + 2
    gained = ((changes > 0).sum() + 1) / rows
    lost = ((changes < 0).sum() + 1) / rows
    error = math.sqrt((gained + lost - (gained - lost) ** 2) / rows)
    margin = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * error
    return max(gained - lost - margin, -1), min(gained - lost + margin, 1)
