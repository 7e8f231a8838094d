import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_llm.errors import UserError


def test_cells_stay_text(read):
    reading = read("a.csv", "a,b,c,d,e,f\n007,NA,None,1.50,, x \n")
    assert reading.fields == [{"a": "007", "b": "NA", "c": "None", "d": "1.50", "e": "", "f": " x "}]


@pytest.mark.parametrize(
    ("content", "line", "note"),
    [
        ("q;a\nOne, two;3\n", 2, "read with semicolons between the cells"),
        ("q\ta\nOne, two\t3\n", 2, "read with tabs between the cells"),
        ("sep=~\nq~a\nOne, two~3\n", 3, "read with '~' between the cells"),
        ('q, a\n"One, two", 3\n', 2, "ignored the spaces after each delimiter, since the header has them too"),
        ('Quiz\n\nq,a\n"One, two",3\n', 4, "took line 3 as the header, and what is above it as a title"),
        ('Quiz,,\n,,\n q ,a,\n"One, two",3,\n,,\n', 4, "took line 3 as the header, and what is above it as a title"),
        ('q,a\n"One, two",3\n\ufeffq,a\n', 2, "skipped the header where it is repeated (1 of the lines)"),
    ],
)
def test_tables_as_people_save_them_give_the_same_row_and_a_note(read, content, line, note):
    reading = read("a.csv", content)
    assert (reading.fields, reading.lines, reading.notes) == ([{"q": "One, two", "a": "3"}], [line], [f"a.csv: {note}"])


def test_a_title_as_wide_as_the_table_is_told_from_a_familiar_header(read):
    assert read("a.csv", "Export, March\nPrompt,Completion\na,b\n").fields == [{"Prompt": "a", "Completion": "b"}]


def test_a_cell_that_is_a_familiar_name_is_not_a_header(read):
    assert read("a.csv", "q,a\nx,y\n,text\n").fields == [{"q": "x", "a": "y"}, {"q": "", "a": "text"}]


def test_punctuation_in_a_single_column_is_not_a_delimiter(read):
    assert read("a.csv", "text\na; b\nc; d\n").fields == [{"text": "a; b"}, {"text": "c; d"}]


def test_an_index_column_gets_a_name(read):
    assert read("a.csv", ",q\n0,x\n").fields == [{"column 1": "0", "q": "x"}]


def test_a_table_that_excel_saved_as_unicode_text_is_a_table(read):
    assert read("a.txt", "prompt\tcompletion\r\na\tb\r\n".encode("utf-16")).fields == [
        {"prompt": "a", "completion": "b"}
    ]


def test_a_tsv_that_was_joined_without_quoting_keeps_its_quotes(read):
    reading = read("a.tsv", 'q\ta\n"Hi," he said\t"yes"\n')
    assert reading.fields == [{"q": '"Hi," he said', "a": '"yes"'}]
    assert reading.notes == ["a.tsv: read quotes as part of the text"]


def test_a_delimiter_may_be_given_as_an_escape(read):
    assert read("a.csv", "q,x\ta\n1,2\t3\n", delimiter="\\t").fields == [{"q,x": "1,2", "a": "3"}]


def test_a_long_cell_is_read(read):
    assert len(read("a.csv", "text\n" + "x" * 200_000).fields[0]["text"]) == 200_000


def test_broken_rows_are_reported_at_their_first_line_and_reading_goes_on(read):
    reading = read("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\ng\n"h" i,j\nk,l\n')
    assert list(zip(reading.lines, reading.errors, strict=True)) == [
        (2, None),
        (4, "the row has 3 cells, but the header has 2; put quotes around cells that hold the delimiter"),
        (5, "the row has only 1 of 2 cells; a cell with line breaks needs quotes"),
        (6, 'a quoted cell goes on after its closing quote; write a quote inside a cell as ""'),
        (7, None),
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("q,a,q\n1,2,3\n", {}, 'a.csv, line 1: the header has 2 columns named "q"'),
        ('q,a\n1,2\n3,"open\n5,6\n7,8\n', {}, "a.csv, line 3: a quote opens a cell here and is not closed"),
        ("q,a\n", {"delimiter": "::"}, "a table's `delimiter` is one character"),
    ],
)
def test_an_ambiguous_table_is_refused(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", content, **options)


CELLS = st.text('xé0 ,;|\t"\n', max_size=8)


@settings(derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS.filter(str.strip)), min_size=1, max_size=5),
    header=st.sampled_from([("prompt", "completion"), ("q", "a")]),
    delimiter=st.sampled_from(",;|\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_what_a_csv_writer_wrote_comes_back(read, rows, header, delimiter, line_end):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    reading = read("a.csv", content.getvalue().replace("\n", line_end))
    assert reading.fields == [dict(zip(header, row, strict=True)) for row in rows]
