"""The history of a run, as a checkpoint stores it: what the model card reports, and the rows that verify an export."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

MOST_POINTS = 500  # in one curve; even, so that they pair up


@dataclass
class Curve:
    """A metric over any number of steps. Each point is the mean of `span` values, at the step of the last of them."""

    steps: list[int] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    span: int = 1
    count: int = 0

    def add(self, step: int, value: float) -> None:
        if self.count == MOST_POINTS * self.span:
            self.means = [(one + other) / 2 for one, other in zip(self.means[::2], self.means[1::2], strict=True)]
            self.steps = self.steps[1::2]
            self.span *= 2
        in_last_point = self.count % self.span
        if in_last_point:
            self.steps[-1] = step
            self.means[-1] += (value - self.means[-1]) / (in_last_point + 1)
        else:
            self.steps.append(step)
            self.means.append(value)
        self.count += 1


@dataclass
class UsedSource:
    """How many rows of one data source a split used."""

    name: str
    split: str
    format: str
    rows: int
    weight: float


@dataclass
class RunHistory:
    """What a run did. Its size does not depend on the length of the run.

    Attributes:
        step: The last optimizer step, or None before the first.
        last: By metric, the latest step and value.
        settings: Plain data, which the model card prints.
        dropped: The number of dropped rows, by reason.
        changes: The settings that changed when the run was resumed, each with its step and its two values.
        rows: The token ids of a few rows, on which an export is compared with the trained model.
    """

    step: int | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    last: dict[str, tuple[int, float]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    data: list[UsedSource] = field(default_factory=list)
    hub_datasets: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    rows: list[list[int]] = field(default_factory=list)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        history = cls(**copy.deepcopy(stored))
        history.curves = {tag: Curve(**curve) for tag, curve in stored.get("curves", {}).items()}
        history.data = [UsedSource(**source) for source in stored.get("data", [])]
        return history

    def to_stored(self) -> dict[str, Any]:
        """Plain data. Before the first step, it has no `step`."""
        return {key: value for key, value in asdict(self).items() if value is not None}
