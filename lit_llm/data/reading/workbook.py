"""Rows from one sheet of an xlsx workbook."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any
from zipfile import BadZipFile

from openpyxl import load_workbook

from lit_llm.data.reading.cell_text import cell_text
from lit_llm.data.reading.file import File
from lit_llm.data.reading.grid import HEAD_RECORDS, CellRow, filled, grid_rows
from lit_llm.data.reading.table import Row
from lit_llm.errors import UserError
from lit_llm.terminal import listing


def read_workbook(file: File) -> Iterator[Row]:
    # openpyxl gives either a formula or its saved value. It takes both to see that a value is missing.
    with opened(file, data_only=True) as values, opened(file, data_only=False) as formulas:
        sheets = {sheet.title: (sheet, formulas[sheet.title]) for sheet in values.worksheets}
        title = named_sheet(file, list(sheets)) if file.sheet else likely_sheet(file, sheets)
        yield from grid_rows(file, sheet_records(*sheets[title]), "row")


@contextmanager
def opened(file: File, data_only: bool) -> Iterator[Any]:
    with file.seekable_content() as stream:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They are about styles and extensions that saving would lose.
                workbook = load_workbook(stream, read_only=True, data_only=data_only)
            with closing(workbook):
                yield workbook
        except UserError:
            raise
        except (BadZipFile, KeyError, OSError, SyntaxError, ValueError, zlib.error) as error:
            raise file.error(f"not a readable workbook ({error}); save it again as .xlsx, with no password") from None


def named_sheet(file: File, titles: list[str]) -> str:
    for title in titles:
        if title.strip().casefold() == str(file.sheet).strip().casefold():
            return title
    raise file.error(f'has no sheet "{file.sheet}"; set `subset` to one of: {listing(titles)}')


def likely_sheet(file: File, sheets: dict[str, tuple[Any, Any]]) -> str:
    """The only visible sheet that is filled, or else the only one with a familiar header."""
    heads = {title: list(islice(filled(sheet_records(*views)), HEAD_RECORDS)) for title, views in sheets.items()}
    used = [title for title, head in heads.items() if head]
    visible = [title for title in used if sheets[title][0].sheet_state == "visible"] or used or list(sheets)[:1]
    likely = [title for title in visible if any(record.names_usual_columns for record in heads[title])] or visible
    if len(likely) != 1:
        raise file.error(f"has several sheets; set `subset` to one of: {listing(visible)}")
    if len(used) > 1:
        file.note(f'read the sheet "{likely[0]}", and not {listing(title for title in used if title not in likely)}')
    return likely[0]


def sheet_records(values: Any, formulas: Any) -> Iterator[CellRow]:
    # Some programs record too small a size for the sheet, and openpyxl would stop there.
    values.reset_dimensions()
    formulas.reset_dimensions()
    for number, (cells, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        error = next(filter(None, map(cell_error, cells, written)), None)
        yield CellRow(number, [cell_text(cell.value, cell.number_format or "General") for cell in cells], error)


def cell_error(cell: Any, written: Any) -> str | None:
    if cell.data_type == "e":
        return f"cell {cell.coordinate} shows the error {cell.value}"
    # A formula that gives "" has no value either, but is typed as a string.
    if written.data_type == "f" and cell.value is None and cell.data_type != "str":
        return f"cell {written.coordinate} is a formula with no saved value; open the workbook and save it again"
    return None
