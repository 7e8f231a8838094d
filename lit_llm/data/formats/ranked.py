"""Pairs from rows that rank or score several answers. The best answer is chosen, and the worst is rejected."""

from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, as_fields, as_list, fold, glimpse, quoted, take
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.messages import read_turns
from lit_llm.data.formats.pairs import explicit_pair, read_preference
from lit_llm.data.formats.prompts import read_prompt
from lit_llm.data.formats.transcripts import is_transcript, read_transcript
from lit_llm.data.notes import DroppedRow
from lit_llm.data.records import Pair
from lit_llm.errors import RowError

TIE = "no answer is preferred"
MIDDLE_ANSWERS = "of more than two ranked answers, only the best and the worst are used"

_ANSWER_KEYS = ("completion", "answer", "response", "content", "text")
# For each key, the sign that makes a better answer's number higher.
_SCORE_KEYS = {"score": 1, "overall_score": 1, "rating": 1, "pm_score": 1, "rank": -1}
_LABELS = {"preferred": 1, "non_preferred": 0}


def read_ranked(row: RowContext, prompt: Cell, answers: Cell, **optional: Cell) -> Pair:
    """Vertex's `completions`, and the lists of UltraFeedback, Nectar and Stack Exchange."""
    if is_transcript(prompt.value):
        turns = read_transcript(ABSENT, prompt)
        turns = turns if turns[-1].message["content"].strip() else turns[:-1]
    else:
        turns = read_prompt(prompt, optional, row)
    return explicit_pair(turns, _best_and_worst(answers, row), optional, row)


def read_candidates(row: RowContext, messages: Cell, **optional: Cell) -> Pair:
    """Bedrock: a chat whose last message has `candidates`, each with a `preferenceLabel`."""
    *prompt, last = as_list(messages.value, f'"{messages.column}"') or [None]
    fields = as_fields(last, f'the end of "{messages.column}"')
    if "candidates" not in fields or not prompt:
        raise RowError(f'"{messages.column}" must hold a prompt, and then a message with "candidates"')
    fields.pop("role", None)
    sides = _best_and_worst(Cell("candidates", fields.pop("candidates")), row)
    row.left_over("message key", fields)
    return explicit_pair(read_turns(Cell(messages.column, prompt), row), sides, optional, row)


def read_numbered(row: RowContext, prompt: Cell, first: Cell, second: Cell, better: Cell, **optional: Cell) -> Pair:
    """PKU's sets: two answers, and which of them is better, counted from 0."""
    if better.text not in ("0", "1"):
        raise RowError(f'"{better.column}" holds {glimpse(better.value)}; it must be 0 or 1')
    chosen, rejected = (first, second) if better.text == "0" else (second, first)
    return read_preference(row, prompt, chosen, rejected, **optional)


def has_candidates(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and item.get("candidates") for item in value)


def _best_and_worst(answers: Cell, row: RowContext) -> list[Cell]:
    what = f'"{answers.column}"'
    scored = [_scored(as_fields(item, what), what, row) for item in as_list(answers.value, what)]
    if len({score for score, _ in scored}) < 2:
        raise DroppedRow(TIE)
    if len(scored) > 2:
        row.add(MIDDLE_ANSWERS)
    return [Cell(answers.column, pick(scored, key=lambda one: one[0])[1]) for pick in (max, min)]


def _scored(fields: dict[str, Any], what: str, row: RowContext) -> tuple[float, Any]:
    """An answer's score, where higher is better, and its text or message."""
    keys = quoted(fields)
    answer = take(fields, _ANSWER_KEYS)
    key = next((key for key in ("preferencelabel", *_SCORE_KEYS) if key in fields), "")
    value = fields.pop(key, None)
    try:
        score = _LABELS[fold(str(value))] if key == "preferencelabel" else _SCORE_KEYS[key] * float(value)
    except (KeyError, TypeError, ValueError):
        score = None
    if score is None or score != score or answer is None:
        raise RowError(
            f'an item of {what} has the keys {keys}; it needs an "answer" and a number under "score" or "rank", '
            'or a "preferenceLabel" of preferred or non-preferred'
        )
    row.left_over(f"{what} key", fields)
    return score, {"role": "assistant", "content": answer} if isinstance(answer, list) else answer
