"""Chooses the format of rows that are labelled good or bad: any of SFT's, and the column of their labels."""

from collections.abc import Collection
from dataclasses import replace

from lit_llm.data.formats.candidates import Rows, column_names
from lit_llm.data.formats.cells import fold, quoted
from lit_llm.data.formats.detection import choose_format, has_sides
from lit_llm.data.formats.format import Format
from lit_llm.data.formats.labels import LABEL_COLUMNS
from lit_llm.data.source import Source
from lit_llm.errors import UserError, require


def choose_feedback_format(
    first_rows: Rows, source: Source, *, used_elsewhere: Collection[str] = (), legacy: bool = False
) -> Format:
    """As `choose_format`. The source's `columns` may name the `label` too."""
    require(
        "keep_undesirable" not in source, "FeedbackData keeps the rows that are labelled bad; remove keep_undesirable"
    )
    columns = {fold(slot): column for slot, column in (source.get("columns") or {}).items()}
    label = _label_column(column_names(first_rows), named=columns.pop("label", None))
    spellings = {key for row in first_rows for key in row if fold(key) == fold(label)}
    unlabelled = source.copy()
    unlabelled["columns"] = columns
    format_ = choose_format(
        first_rows, unlabelled, pairs=False, used_elsewhere={*used_elsewhere, *spellings}, legacy=legacy
    )
    guess = () if fold(label) == "label" else (f'label from "{label}"',)
    return replace(format_, labels=(), feedback=label, notes=(*guess, *format_.notes))


def _label_column(found: list[str], named: str | None) -> str:
    for name in LABEL_COLUMNS if named is None else [named]:
        matches = [column for column in found if fold(column) == fold(name)]
        if matches:
            return name if name in matches else matches[0]
    if named is not None:
        raise UserError(f'columns: the rows have no column "{named}" for the label; they have {quoted(found)}')
    problem = f'the rows have no "label" that says whether an answer is good or bad; their columns are {quoted(found)}'
    if has_sides(found):
        raise UserError(f"{problem}. Train on pairs with DPOModule (--model DPOModule --data PreferenceData)")
    raise UserError(
        f"{problem}. Name its column with columns: {{label: COLUMN}}, or if all answers are good, train with SFTModule"
    )
