"""What reading and encoding have to say about one row, and the corrections that a released run may have to skip."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NoReturn

from lit_llm.errors import RowError
from lit_llm.terminal import counted

LEGACY_ADVICE = "a run from the first release goes on with data.legacy_rows: true"
_UNUSED = "not using "
_MOST_UNUSED = 40


class Correction(StrEnum):
    """A way in which a row's tokens or loss mask differ from those of the first release. `legacy_rows` skips all."""

    LOSS_MARKS = "loss marks on turns are obeyed"
    LABELS = "rows labelled false are dropped"
    EMPTY_PROMPTS = "rows with an empty prompt are dropped"
    REFUSALS = "rows with media, an infinite number or an unclear loss mark are refused"
    NEW_SHAPES = "rows are read that were refused or taken for another format"
    NEW_KEYS = "keys are used that were ignored, such as reasoning or tools"
    TEMPLATE_KWARGS = "a row's chat_template_kwargs apply"
    TOOL_SCHEMAS = "tool schemas are wrapped as servers pass them"
    TOOL_TEXT = "tools, calls and results are written once, in a form that the template keeps"
    REASONING = "reasoning is kept, in the template's own form"
    GENERATION_PROMPT = "an answer follows the whole generation prompt"
    TEMPLATED_TEXT = "text that is already templated gets no second template or end of turn"
    DEVELOPER_ROLE = "a developer message that the template ignores becomes a system message"
    LOST_PARTS = "rows of which the template loses a part are dropped"


_CORRECTIONS = frozenset(correction.value for correction in Correction)


class DroppedRow(Exception):
    """A sound row that is not trained on. `reason` is a few fixed words, by which such rows are counted."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass
class RowNotes:
    """Collects fixed sentences about a row. They are counted over the source, and reported at the start."""

    legacy: bool = False
    said: list[str] = field(default_factory=list)

    def add(self, *notes: str) -> None:
        self.said += (note for note in notes if note not in self.said)

    def unused(self, kind: str, names: Iterable[object]) -> None:
        self.add(*(f'{_UNUSED}the {kind} "{name}"' for name in names))

    def corrects(self, correction: Correction) -> bool:
        """Whether to make a correction that this row calls for. If so, it is recorded."""
        if not self.legacy:
            self.add(correction.value)
        return not self.legacy

    def refuse(self, problem: str) -> None:
        """Refuses a row that the first release accepted."""
        if self.corrects(Correction.REFUSALS):
            raise RowError(self.explained(problem))

    def drop(self, reason: str, *remedies: str) -> NoReturn:
        """Drops the row, and with it the notes on how it would have been learned."""
        self.said[:] = [note for note in self.said if note in _CORRECTIONS or note.startswith(_UNUSED)]
        self.add(*remedies)
        raise DroppedRow(reason)

    def explained(self, error: RowError | str) -> str:
        """An error's message, which names `legacy_rows` if a correction may have led to it."""
        if _CORRECTIONS.isdisjoint(self.said):
            return str(error)
        return f"{error} ({LEGACY_ADVICE})"

    def read_new_shape(self) -> None:
        """For a row that the first release refused. Its runs with `skip_bad_rows` went on without the row."""
        if not self.corrects(Correction.NEW_SHAPES):
            raise RowError("this shape of row cannot be read with data.legacy_rows; remove that setting")


def corrections_among(notes: Mapping[str, int]) -> Counter[str]:
    return Counter({note: rows for note, rows in notes.items() if note in _CORRECTIONS})


def warnings_among(notes: Mapping[str, int]) -> list[str]:
    """A line for each note, with its number of rows. Corrections are how rows should be read, and are no warnings."""
    unused = [note for note in notes if note.startswith(_UNUSED)]
    left_out = {*_CORRECTIONS, *unused[_MOST_UNUSED:]}
    lines = [f"{counted(rows, 'row')}: {note}" for note, rows in notes.items() if note not in left_out]
    if len(unused) > _MOST_UNUSED:
        lines.append(f"further rows: {_UNUSED}{counted(len(unused) - _MOST_UNUSED, 'more key')}")
    return lines
