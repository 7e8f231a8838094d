import gzip
from datetime import date, datetime, time, timedelta
from pathlib import Path
from zipfile import ZipFile

import pytest
from openpyxl import Workbook

from lit_llm.data.reading import Row
from lit_llm.data.reading.cell_text import cell_text
from lit_llm.errors import UserError


def save(**sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save("a.xlsx")


def test_rows_are_text_and_have_the_sheets_own_numbers(read):
    save(data=[["Quiz"], [], ["q", "a"], ["007", 42], [], ["NA"], [date(2024, 3, 1), True]])
    assert read("a.xlsx").rows == [
        Row("a.xlsx", 4, "row", {"q": "007", "a": "42"}),
        Row("a.xlsx", 6, "row", {"q": "NA", "a": ""}),
        Row("a.xlsx", 7, "row", {"q": "2024-03-01", "a": "TRUE"}),
    ]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (2.675, "0.00", "2.68"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (-5, "0;[Red]0", "-5"),
        (5, "0.00\\ [$€-407]", "5.00 €"),
        (1500, "0.00E+00", "1500"),
        (datetime(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime(2024, 3, 1), "[$-409]d\\ mmm\\ yyyy;@", "1 Mar 2024"),
        (datetime(2024, 3, 1, 14, 5), "dd/mm/yy hh:mm", "01/03/24 14:05"),
        (time(14, 5), "h:mm AM/PM", "2:05 PM"),
        (timedelta(hours=26, seconds=3), "[h]:mm:ss", "26:00:03"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_reads_as_it_is_shown(value, number_format, shown):
    assert cell_text(value, number_format) == shown


def test_a_formula_gives_its_saved_value_or_a_broken_row(read):
    save(data=[["q", "a"], ["saved", "=1+1"], ["empty", "=T(1)"], ["unsaved", "=2+2"], ["failed", "#DIV/0!"]])
    with ZipFile("a.xlsx") as old, ZipFile("b.xlsx", "w") as new:
        for part in old.namelist():
            content = old.read(part).replace(b"<v></v>", b"<v />")  # openpyxl writes the first if it has lxml
            content = content.replace(b"<f>1+1</f><v />", b"<f>1+1</f><v>2</v>")
            new.writestr(part, content.replace(b'<c r="B3">', b'<c r="B3" t="str">'))
    reading = read("b.xlsx")
    assert reading.fields == [{"q": "saved", "a": "2"}, {"q": "empty", "a": ""}, {}, {}]
    assert reading.errors[2:] == [
        "cell B4 is a formula with no saved value; open the workbook and save it again",
        "cell B5 shows the error #DIV/0!",
    ]


def test_the_sheet_with_a_familiar_header_is_chosen_over_a_cover(read):
    save(cover=[["About this file"]], data=[["text"], ["a"]], empty=[])
    reading = read("a.xlsx")
    assert (reading.fields, reading.notes) == ([{"text": "a"}], ['a.xlsx: read the sheet "data", and not cover'])


def test_sheets_that_are_alike_need_a_subset(read):
    save(old=[["text"], ["a"]], new=[["text"], ["b"]])
    assert read("a.xlsx", subset="New").fields == [{"text": "b"}]
    for options in ({}, {"subset": "newest"}):
        with pytest.raises(UserError, match="set `subset` to one of: old, new"):
            read("a.xlsx", **options)


def test_a_gzipped_workbook_is_read(read):
    save(data=[["text"], ["a"]])
    assert read("a.xlsx.gz", gzip.compress(Path("a.xlsx").read_bytes())).fields == [{"text": "a"}]


def test_a_renamed_csv_is_not_a_workbook(read):
    with pytest.raises(UserError, match=r"a\.xlsx: not a readable workbook"):
        read("a.xlsx", "q,a\n1,2\n")
