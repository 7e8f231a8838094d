"""A value of `columns` that is made from several of a row's cells, as in "{Subject}: {Message}"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from lit_llm.data.formats.cells import Cell, fold, quoted
from lit_llm.errors import RowError, UserError

_FIELD = re.compile(r"\{([^{}]*)\}")
_FIELD_OR_ESCAPE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def is_template(value: str, columns: Sequence[str]) -> bool:
    return bool(_FIELD.search(value)) and fold(value) not in map(fold, columns)


@dataclass(frozen=True)
class ColumnTemplate:
    """Texts, with a column between each two of them. `written` is the template as the user gave it."""

    written: str
    texts: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, written: str, found: Sequence[str]) -> Self:
        """`found` are the rows' columns. A brace that encloses no name is text, so that JSON can be written."""
        # `}}` also ends nested JSON, so it is an escape only beside `{{`.
        pattern = _FIELD_OR_ESCAPE if "{{" in written else _FIELD
        texts = [""]
        columns = []
        position = 0
        for match in pattern.finditer(written):
            texts[-1] += written[position : match.start()]
            position = match.end()
            if match[1] is None:
                texts[-1] += match[0][0]
            else:
                columns.append(_spelled_as_in_rows(match[1], found, written))
                texts.append("")
        texts[-1] += written[position:]
        if not columns:
            raise UserError(
                f"columns: the template {written!r} names no column; put one of {quoted(found)} between single braces"
            )
        return cls(written, tuple(texts), tuple(columns))

    def cells(self, fields: Mapping[str, Any]) -> list[Cell]:
        return [Cell(column, fields[self._key_of(column, fields)]) for column in self.columns]

    def fill(self, fields: Mapping[str, Any]) -> str:
        pieces = (cell.text + text for cell, text in zip(self.cells(fields), self.texts[1:], strict=True))
        return self.texts[0] + "".join(pieces)

    def _key_of(self, column: str, fields: Mapping[str, Any]) -> str:
        if column in fields:
            return column
        for key in fields:
            if fold(key) == fold(column):
                return key
        raise RowError(f'the row lacks "{column}", which the template {self.written!r} needs (it has {quoted(fields)})')


def _spelled_as_in_rows(name: str, found: Sequence[str], written: str) -> str:
    if name in found:
        return name
    spellings = {fold(column): column for column in found}
    if fold(name) in spellings:
        return spellings[fold(name)]
    close = get_close_matches(fold(name), spellings, n=1)
    remedy = f"Did you mean {{{spellings[close[0]]}}}?" if close else "For braces that are text, write {{ and }}"
    raise UserError(
        f'columns: the template {written!r} names "{name}", which is no column; the rows have {quoted(found)}. {remedy}'
    )
