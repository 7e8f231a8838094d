"""What an export is told of the run that it comes from."""

from typing import Any, TypedDict


class HistoryState(TypedDict, total=False):
    """Plain data, whose size does not depend on the length of the run."""

    step: int
    curves: dict[str, dict[str, Any]]  # by tag, the fields of a `Curve`
    last: dict[str, tuple[int, float]]  # by tag, the latest step and value
    settings: dict[str, Any]
    data: list[dict[str, Any]]  # name, split, format, rows and weight
    hub_datasets: list[str]
    dropped: dict[str, int]  # rows by reason
    rows: list[list[int]]  # token ids
