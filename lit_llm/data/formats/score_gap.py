"""The scores that some preference sets give each side."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from lit_llm.errors import RowError

_NAMES = [
    ("preference_accept", "preference_reject"),
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
]
SCORE_COLUMNS = ("preference", *(name for names in _NAMES for name in names))


def score_gap(fields: Mapping[str, Any]) -> float:
    """By how much the chosen side scores higher. A list, with a score for each turn, counts as its mean."""
    names = next((names for names in _NAMES if fields.keys() >= set(names)), None)
    if names is None:
        raise RowError(f"min_score_gap needs the columns {', or '.join(' and '.join(names) for names in _NAMES)}")
    try:
        return _mean(fields[names[0]]) - _mean(fields[names[1]])
    except (TypeError, ValueError):
        raise RowError(f"{' and '.join(names)} must be numbers, for min_score_gap") from None


def _mean(scores: Any) -> float:
    return fmean(map(float, scores)) if isinstance(scores, list) else float(scores)
