"""A format, bound to the columns of one source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lit_llm.data.formats.cells import Cell, fold, quoted
from lit_llm.data.formats.messages import ROLES, Roles
from lit_llm.data.records import Pair, Record
from lit_llm.errors import RowError


@dataclass(frozen=True)
class Format:
    """Turns a source's rows into records. `choose_format` makes it.

    Attributes:
        name: What the `format` setting calls it.
        read: The format's reader.
        required: The rows' own names of the columns that the reader needs, in its order.
        optional: The reader's other cells, each with the names to look under: they may first occur late in a file.
        roles: The source's own role names, folded, and what they mean.
        chosen_only: Whether a pair gives just its chosen conversation, for SFT.
        notes: What the user should be told of how the columns were read.
    """

    name: str
    read: Callable[..., Record]
    required: tuple[str, ...]
    optional: tuple[tuple[str, tuple[str, ...]], ...] = ()
    roles: tuple[tuple[str, str], ...] = ()
    chosen_only: bool = False
    notes: tuple[str, ...] = ()

    def describe(self) -> str:
        """The name, with any guess made: `prompt_completion (completion from "Answer")`."""
        return f"{self.name} ({'; '.join(self.notes)})" if self.notes else self.name

    def parse(self, fields: Mapping[str, Any]) -> Record:
        """Raises `RowError`, with the cause and the remedy, for a row that cannot be read."""
        required, optional, roles = _locate(self, tuple(fields))
        record = self.read(
            roles,
            *[Cell(column, fields[column]) for column in required],
            **{slot: Cell(column, fields[column]) for slot, column in optional},
        )
        return record.chosen if self.chosen_only and isinstance(record, Pair) else record


@lru_cache(maxsize=256)  # nearly all of a source's rows have the same keys
def _locate(format: Format, keys: tuple[str, ...]) -> tuple[list[str], list[tuple[str, str]], Roles]:
    """The keys that hold the required and the optional cells, and the roles to read them with."""
    by_folded_name = {fold(key): key for key in keys}

    def find(*names: str) -> list[str]:
        return [name if name in keys else by_folded_name[fold(name)] for name in names if fold(name) in by_folded_name]

    missing = [name for name in format.required if not find(name)]
    if missing:
        raise RowError(
            f"the row lacks {quoted(missing)}, which the {format.name} format needs (it has {quoted(keys)}); "
            "fix it, or put rows of another format in a source of their own"
        )
    optional = [(slot, key) for slot, names in format.optional for key in find(*names)[:1]]
    return find(*format.required), optional, {**ROLES, **dict(format.roles)}
