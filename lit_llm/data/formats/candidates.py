"""The ways in which a source's columns could be read, and which of them are the most likely."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from lit_llm.data.formats.cells import fold
from lit_llm.data.formats.context import Roles
from lit_llm.data.formats.layouts import Layout

Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Candidate:
    """A layout, with the column for each of its slots that has one. `named` are the slots that the user set."""

    layout: Layout
    columns: dict[str, str]
    named: frozenset[str]

    @property
    def used(self) -> set[str]:
        return set(self.columns.values())

    @property
    def guesses(self) -> dict[str, str]:
        """The columns that go by another name than the format's."""
        return {slot: column for slot, column in self.columns.items() if fold(column) != slot}

    def values(self, rows: Rows) -> list[dict[str, Any]]:
        """By slot, the values of the rows that have every required column."""
        folded_rows = ({fold(key): value for key, value in row.items()} for row in rows)
        return [
            {slot: row.get(fold(column)) for slot, column in self.columns.items()}
            for row in folded_rows
            if all(fold(self.columns[slot]) in row for slot in self.layout.required)
        ]


def column_names(rows: Rows) -> list[str]:
    """The rows' columns. `Answer` and `answer` are one column, unless a row has both."""
    spellings: dict[str, list[str]] = {}
    for row in rows:
        in_row: dict[str, list[str]] = {}
        for key in row:
            in_row.setdefault(fold(key), []).append(key)
        spellings |= {name: keys for name, keys in in_row.items() if len(keys) > len(spellings.get(name, ()))}
    return [key for keys in spellings.values() for key in keys]


def slot_for(layout: Layout, name: str) -> str | None:
    """The slot that a key of the `columns` setting stands for."""
    return name if name in layout.slots else next((slot for slot, names in layout.slots.items() if name in names), None)


def candidates_for(layout: Layout, found: list[str], settings: Mapping[str, str]) -> Iterator[Candidate]:
    """Every way to fill the layout's slots that uses all of the `columns` setting, where "" leaves a slot empty."""
    named = {slot_for(layout, name) or "": column for name, column in settings.items()}
    if "" in named or len(named) < len(settings):
        return
    free = [column for column in found if column not in named.values()]

    def options(slot: str) -> list[str]:
        if slot in named:
            return [named[slot]]
        matches = [column for column in free if fold(column) in layout.slots[slot]]
        return [column for column in matches if fold(column) == slot] or matches or [""]

    for choice in product(*map(options, layout.slots)):
        columns = {slot: column for slot, column in zip(layout.slots, choice, strict=True) if column}
        if columns.keys() >= {*layout.required, *layout.together}:
            yield Candidate(layout, columns, frozenset(named))


def suited(candidates: list[Candidate], rows: Rows, roles: Roles) -> list[Candidate]:
    """The candidates that the values support. A stray row is an error on its own line, and decides nothing."""
    counts = [sum(one.layout.suits(values, roles) for values in one.values(rows)) for one in candidates]
    supported = [candidate for candidate, count in zip(candidates, counts, strict=True) if 2 * count > max(counts)]
    width = len(column_names(rows))
    return [candidate for candidate in supported if not candidate.layout.stands_alone or len(candidate.used) == width]


def likeliest(candidates: list[Candidate], settings: Mapping[str, str]) -> list[Candidate]:
    """Narrows the candidates down by rules that are safe. More than one left is for the user to decide."""
    for is_preferred in (
        lambda candidate: not candidate.layout.is_fallback,
        lambda candidate: candidate.named == settings.keys(),
        # A chat column beside others holds the whole row, and a text column a rendering of it.
        lambda candidate: candidate.layout.name in ("messages", "sharegpt", "pretraining"),
        lambda candidate: candidate.layout.name != "text",
    ):
        candidates = list(filter(is_preferred, candidates)) or candidates
    candidates = [
        candidate
        for index, candidate in enumerate(candidates)
        if not any(candidate.used < other.used for other in candidates)
        and not any(candidate.used == earlier.used for earlier in candidates[:index])
    ]
    exact = [candidate for candidate in candidates if candidate.guesses.keys().isdisjoint(candidate.layout.required)]
    used_exactly = {column for candidate in exact for column in candidate.used}
    return [candidate for candidate in candidates if candidate in exact or candidate.used.isdisjoint(used_exactly)]
