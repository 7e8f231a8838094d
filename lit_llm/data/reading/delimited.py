"""Rows from CSV and TSV. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TextIO

from lit_llm.data.reading.decoding import bounded_lines, open_text
from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.grid import HEAD_RECORDS, CellRow, filled, grid_rows, header_index
from lit_llm.data.reading.table import MAX_ROW_CHARS, TOO_LARGE, Row

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
MAX_TITLE_LINES = 5
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
STRAY_QUOTE = 'a quoted cell goes on after its closing quote; write a quote inside a cell as ""'
OPEN_QUOTE = "a quote opens a cell here and is not closed where the cell ends"


def read_delimited(file: File) -> Iterator[Row]:
    # The default of 131,072 is less than a long document. The setting is the whole process's, so only raise it.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(file) as text:
        head = text.read(CHUNK)
    hint = EXCEL_HINT.match(head)
    head = head[hint.end() :] if hint else head
    dialect = choose_dialect(file, head, hint[1] if hint else None)
    with open_text(file) as text:
        if hint:
            text.readline()
        yield from grid_rows(file, file_records(file, text, dialect, 2 if hint else 1), "line")


def choose_dialect(file: File, head: str, hinted: str | None) -> dict[str, Any]:
    if file.delimiter and (len(file.delimiter) > 1 or file.delimiter in '"\n\r'):
        raise file.error(f"a table's `delimiter` is one character, such as ; or \\t, and not {file.delimiter!r}")
    usual = "\t" if file.suffix in (".tsv", ".tab") else ","
    delimiter = file.delimiter or hinted or guess_delimiter(head, usual)
    if not file.delimiter and delimiter != usual:
        file.note(f"read with {DELIMITERS.get(delimiter, repr(delimiter))} between the cells")
    dialect: dict[str, Any] = {"delimiter": delimiter}
    records = first_records(head, delimiter)
    later_names = records[header_index(records)].cells[1:] if records else []
    if any(map(str.strip, later_names)) and all(name.startswith(" ") for name in later_names):
        file.note("ignored the spaces after each delimiter, since the header has them too")
        dialect["skipinitialspace"] = True
    if delimiter == "\t" and has_literal_quotes(file):
        file.note("read quotes as part of the text")
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def first_records(head: str, delimiter: str) -> list[CellRow]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    return list(islice(filled(CellRow(reader.line_num, cells) for cells in reader), HEAD_RECORDS))


def guess_delimiter(head: str, usual: str) -> str:
    """The delimiter that gives a header of familiar names, or else the one that `csv.Sniffer` finds."""
    for delimiter in (usual, *DELIMITERS):
        records = first_records(head, delimiter)
        if records and records[header_index(records)].names_usual_columns:
            return delimiter
    # The sniffer counts characters a line, so it must see neither quoted text, nor padding, nor a title.
    lines = [line for line in re.sub(r'"[^"]*"|[\'"]', "x", head).split("\n") if line.strip(",;|\t ")][:HEAD_RECORDS]
    below_titles = [lines[start:] for start in range(min(MAX_TITLE_LINES + 1, len(lines) - 1))]
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]  # In a tie, the commas are decimal commas or prose.
    for sample in [*below_titles, lines[:1]]:
        with suppress(csv.Error):
            return sniffer.sniff("\n".join(sample), "".join(DELIMITERS)).delimiter
    return usual


def has_literal_quotes(file: File) -> bool:
    """Scripts write TSV by joining cells with tabs. Then the quoting is invalid, yet all lines are even."""
    with open_text(file) as text:
        if len({line.count("\t") for line in checked_lines(file, text) if line.strip()}) > 1:
            return False
    with open_text(file) as text:
        reader = csv.reader(checked_lines(file, text), delimiter="\t", strict=True)
        try:
            return any(reader.line_num != number for number, _ in enumerate(reader, 1))
        except csv.Error:
            return True


def checked_lines(file: File, text: TextIO, first_line: int = 1) -> Iterable[str]:
    for number, line in enumerate(bounded_lines(text), first_line):
        if line is None:
            raise file.error(TOO_LARGE, number)
        yield line


def file_records(file: File, text: TextIO, dialect: dict[str, Any], first_line: int) -> Iterator[CellRow]:
    reader = csv.reader(checked_lines(file, text, first_line), strict=True, **dialect)
    while True:
        line = first_line + reader.line_num
        try:
            yield CellRow(line, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise file.error(f"{TOO_LARGE}; is a quote not closed?", line) from None
            # Over several lines, there is no telling how many rows the cell has swallowed.
            if first_line + reader.line_num > line + 1:
                raise file.error(OPEN_QUOTE, line) from None
            yield CellRow(line, [], OPEN_QUOTE if "end of data" in str(error) else STRAY_QUOTE)
