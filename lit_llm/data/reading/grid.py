"""From lines of cells to rows: finds the header of a CSV file or a sheet, and names the cells."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from operator import eq
from typing import NamedTuple

from lit_llm.data.reading.file import File
from lit_llm.data.reading.table import MAX_ROW_CHARS, TOO_LARGE, Row, column_name

HEAD_RECORDS = 50
# Only hints for telling a header from a title. A table with other names is read as well.
USUAL_COLUMNS = frozenset(
    {"answer", "chosen", "completion", "conversations", "input", "instruction", "messages", "output"}
    | {"prompt", "question", "rejected", "response", "source", "system", "target", "text"}
)


class CellRow(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that spreadsheets pad the end with."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width

    @property
    def names_usual_columns(self) -> bool:
        names = [name.lower() for name in map(column_name, self.cells) if name]
        return bool(names) and len(USUAL_COLUMNS.intersection(names)) >= min(2, len(names))


def filled(records: Iterable[CellRow]) -> Iterator[CellRow]:
    return (record for record in records if record.error or record.width)


def header_index(head: list[CellRow]) -> int:
    """Where the header is among a table's first filled records. Titles are narrower than the table."""
    widths = Counter(record.width for record in head)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    for index, record in enumerate(head):
        # Further down, or in a wider table, a lone "text" is more likely a cell than a header.
        may_be_lone = index == 0 or (usual_width == 1 and index <= 2)
        if record.names_usual_columns and (may_be_lone or sum(map(bool, record.cells)) > 1):
            return index
    return next(index for index, record in enumerate(head) if record.width >= usual_width)


def grid_rows(file: File, records: Iterable[CellRow], place: str) -> Iterator[Row]:
    records = filled(records)
    head = list(islice(records, HEAD_RECORDS))
    if not head:
        return
    index = header_index(head)
    header = head[index]
    names = column_names(file, header, place)
    if index:
        file.note(f"took {place} {header.line} as the header, and what is above it as a title")
    repeats = 0
    for record in chain(head[index + 1 :], records):
        if is_repeated_header(record, header):
            repeats += 1
            continue
        error = record.error or row_error(record, names, place)
        fields = {} if error else dict(zip(names, chain(record.cells, repeat("")), strict=False))
        yield Row(file.name, record.line, place, fields, error)
    if repeats:
        file.note(f"skipped the header where it is repeated ({repeats:,} of the {place}s)")


def column_names(file: File, header: CellRow, place: str) -> list[str]:
    if header.error:
        raise file.error(header.error, header.line, place)
    names = [column_name(cell) or f"column {number}" for number, cell in enumerate(header.cells[: header.width], 1)]
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise file.error(f'the header has {count} columns named "{name}"; rename or remove one', header.line, place)
    return names


def is_repeated_header(record: CellRow, header: CellRow) -> bool:
    """Joining files repeats their header. With one column, a repeat cannot be told from a cell."""
    if len(record.cells) != len(header.cells):
        return False
    return all(map(eq, map(column_name, record.cells), map(column_name, header.cells))) and header.width > 1


def row_error(record: CellRow, names: list[str], place: str) -> str | None:
    if sum(map(len, record.cells)) > MAX_ROW_CHARS:
        return TOO_LARGE
    is_sheet = place == "row"  # A sheet stores no empty cells at the end of a row.
    if record.width > len(names):
        advice = "give every column a name" if is_sheet else "put quotes around cells that hold the delimiter"
        return f"the row has {record.width} cells, but the header has {len(names)}; {advice}"
    if len(record.cells) < len(names) and not is_sheet:
        return f"the row has only {len(record.cells)} of {len(names)} cells; a cell with line breaks needs quotes"
    return None
