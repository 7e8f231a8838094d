"""Loss marks: how other trainers and the hosted services say that a turn, or a piece of it, is not to be learned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lit_llm.data.formats.cells import as_fields, as_list, glimpse, is_blank, is_empty, quoted, take
from lit_llm.data.formats.context import RowContext
from lit_llm.data.notes import Correction
from lit_llm.data.records import MaskedSpan
from lit_llm.errors import RowError

# For each key, the value that puts a turn in the loss mask. A bare "mask" means either, and is reported as unused.
MARKS = {
    "weight": True,  # OpenAI, Mistral, Together, Fireworks
    "loss": True,  # ms-swift, xtuner
    "loss_scale": True,  # ms-swift
    "output_with_loss": True,  # xtuner's exchanges
    "loss_weight": True,  # LLaMA-Factory
    "train": True,  # Axolotl
    "training": True,
    "trainable": True,  # Tinker
    "loss_mask": True,
    "step_loss_mask": True,  # slime
    "masked": False,  # torchtune
}
DETAIL_KEYS = ("train_detail", "train_details", "training_detail")
_WORDS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Piece(NamedTuple):
    """Some of a message's text. With no mark of its own, it follows the turn's."""

    text: str
    is_target: bool | None = None


def take_mark(fields: dict[str, Any], row: RowContext, *, of_part: bool = False) -> bool | None:
    """Whether the marks among `fields` say to train, or None if there are none. Removes them."""
    said: dict[str, bool] = {}
    for key in [key for key in fields if key in MARKS]:
        value = fields.pop(key)
        is_released = key == "weight" and not of_part
        if is_blank(value) or (row.legacy and not is_released):
            continue
        word = str(value).strip().casefold()
        if word not in _WORDS:
            trains, masks = ("1", "0") if MARKS[key] else ("0", "1")
            problem = (
                f"a {key} of {glimpse(value)} is not supported; use {trains} to train on a turn, or {masks} to mask it"
            )
            if is_released:
                raise RowError(problem)
            row.refuse(problem)
        said[key] = _WORDS[word] == MARKS[key]
        if not (said[key] or is_released):
            row.corrects(Correction.LOSS_MARKS)
    if len(set(said.values())) > 1:
        row.refuse(f"the loss marks {quoted(said)} disagree; keep one")
    return next(iter(said.values()), None)


def take_details(fields: dict[str, Any], pieces: list[Piece], row: RowContext) -> list[Piece]:
    """Applies Axolotl's ranges of characters, which include their last one. What no range covers is not learned."""
    details = take(fields, DETAIL_KEYS)
    if is_empty(details) or not row.corrects(Correction.LOSS_MARKS):
        return pieces
    text = joined(pieces)
    marked = []
    position = 0
    for item in as_list(details, '"train_detail"'):
        detail = as_fields(item, '"train_detail"')
        start = detail.pop("begin_offset", None)
        last = detail.pop("end_offset", None)
        is_target = take_mark(detail, row, of_part=True)
        if not (isinstance(start, int) and isinstance(last, int) and position <= start <= last) or is_target is None:
            raise RowError(
                f'"train_detail" holds {glimpse(item)}; give each range a "begin_offset", an "end_offset" and '
                '"train", in order and without overlap'
            )
        row.left_over("key of a range", detail)
        marked += [Piece(text[position:start], False), Piece(text[start : last + 1], is_target)]
        position = last + 1
    return [*marked, Piece(text[position:], False)]


def joined(pieces: Sequence[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def masked_spans(pieces: Sequence[Piece], turn_is_target: bool) -> list[MaskedSpan]:
    text = joined(pieces)
    spans = []
    start = 0
    for piece in pieces:
        is_target = turn_is_target if piece.is_target is None else piece.is_target
        if piece.text and not is_target:
            spans.append(MaskedSpan(text, start, start + len(piece.text)))
        start += len(piece.text)
    return spans
