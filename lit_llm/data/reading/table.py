"""What every reader gives, and the limits that they all keep."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lit_llm.data.reading.stamp import Stamp
from lit_llm.errors import UserError
from lit_llm.seeds import permutation

MAX_ROW_CHARS = 32_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

# The options of a source that only some kinds of source can use.
READING_OPTIONS = ("subset", "data_files", "revision", "token", "encoding", "delimiter")


class Row(NamedTuple):
    """One row, and where a user can find it.

    Attributes:
        file: The file's path, the hub name, or "dataset".
        line: The line where the row starts, or its number. Both count from 1.
        place: Which of those it is: "line" or "row".
        fields: The row's columns. Empty if the row is broken.
        error: Why this one row is broken, without its file or line.
    """

    file: str
    line: int
    place: str
    fields: dict[str, Any]
    error: str | None = None


@dataclass
class ReadingLog:
    """What a table reports while its rows are read: its guesses, and its progress from 0 to 1."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    share_read: float = 0


class Table(ABC):
    """One split of one source.

    Attributes:
        sampled_from: If the table is a sample, the number of rows that it was drawn from.
    """

    name: str
    sampled_from: int | None = None

    @abstractmethod
    def stamp(self) -> Stamp | None:
        """What tells, without reading, that the fingerprint is unchanged. None for rows that are only in memory."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the content, of the options that it is read with, and of the notes on what was left out."""

    @abstractmethod
    def rows(self, log: ReadingLog) -> Iterator[Row]:
        """Streams the rows from the start, broken ones included."""

    @property
    def unsampled(self) -> "Table":
        """All the rows that this table was drawn from, for a format whose rows refer to each other."""
        return self

    def sampled(self, size: int, seed: int) -> "Table":
        """Just the rows at `drawn_numbers`, if that saves fetching the others. Otherwise the table itself."""
        return self


def drawn_numbers(total: int, size: int, seed: int) -> np.ndarray:
    """The rows of a sample, in ascending order."""
    return np.sort(permutation(total, seed, "sample")[:size])


def column_name(written: str) -> str:
    return written.replace("\ufeff", "").strip()


def named_row(file: str, line: int, place: str, fields: dict[str, Any]) -> Row:
    """The row of `fields`, without the stray spaces and byte-order marks in its keys."""
    named = {column_name(key): value for key, value in fields.items()}
    if len(named) < len(fields):
        return Row(file, line, place, {}, f"two of the keys {list(fields)} differ only in spaces; keep one")
    return Row(file, line, place, named)


def characters_in(value: Any) -> int:
    """Those of all the texts in `value`, however deep they lie."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(characters_in, value.values()))
    return sum(map(characters_in, value)) if isinstance(value, list | tuple) else 0


def is_too_deep(value: Any, json_text: str) -> bool:
    if json_text.count("{") + json_text.count("[") <= MAX_DEPTH:
        return False
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def refuse_options(source: Mapping[str, Any], options: Iterable[str], name: str, what: str) -> None:
    """An option that is ignored lets the user believe that it worked."""
    for option in options:
        if source.get(option) is not None:
            raise UserError(f"{name}: `{option}` does not apply to {what}; remove it")
