import json
from itertools import islice
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_llm.data.reading import ReadingLog, open_source
from lit_llm.errors import UserError

DEEP = "the row is nested deeper than the limit of 100 levels"


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ('{"a": 1}\n\n{"a": 2}', [1, 3]),
        ('{"a": 1},\n{"a": 2},\n', [1, 2]),
        ('{"a": 1}{"a": 2}\n', [1, 1]),
        ('{"a": 1}\n\ufeff{" a ": 2}\n', [1, 2]),
        ('[{"a": 1}, {"a": 2}]', [1, 1]),
        ('[\n{"a": 1},\n\n{\n"a": 2},\n]\n', [2, 4]),
        ('{\n "a": 1\n}\n{\n "a": 2\n}\n', [1, 4]),
        ('{"tags": ["x"], "data": [\n{"a": 1},\n{"a": 2}\n], "n": 2}', [2, 3]),
    ],
)
def test_every_layout_under_every_name_gives_the_rows_and_their_lines(read, name, content, lines):
    reading = read(name, content)
    assert (reading.fields, reading.lines) == ([{"a": 1}, {"a": 2}], lines)


@pytest.mark.parametrize(
    ("name", "content", "notes"),
    [
        ("a.json", '{"a": 1}\n{"a": 2}', ["a.json: read as JSON Lines"]),
        ("a.jsonl", '[{"a": 1}]', ["a.jsonl: read as one JSON list"]),
        ("a.json", '{"conversations": [{"messages": []}]}', ['a.json: read the rows under "conversations"']),
        ("a.json", "[]", ["a.json: has no rows"]),
        ("a.jsonl", '{"a": 1}\n', []),
    ],
)
def test_a_layout_that_the_name_does_not_promise_is_reported(read, name, content, notes):
    assert read(name, content).notes == notes


def test_a_file_of_one_conversation_is_one_row(read):
    row = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}]}
    assert read("a.json", json.dumps(row, indent=2)).fields == [row]


def test_parallel_lists_are_rows(read):
    question = {"from": "human", "value": "Hi"}
    columns = {"clip": ["a", "b"], "prompt": [question] * 2, "chosen": [["x"], ["y"]], "version": 2}
    assert read("a.json", json.dumps(columns)).fields == [
        {"clip": "a", "prompt": question, "chosen": ["x"]},
        {"clip": "b", "prompt": question, "chosen": ["y"]},
    ]


def test_a_wrapped_list_is_not_confused_with_a_deeper_one_of_its_name(read):
    assert read("a.json", '{"meta": {"data": [{"a": 0}]}, "data": [{"a": 1}]}').fields == [{"a": 1}]


def test_mixed_types_load_and_tool_schemas_stay_as_written(read):
    rows = [{"id": 1, "tools": [{"a": {"default": None}}]}, {"id": "x", "tools": [{"b": 1}]}]
    assert read("a.json", json.dumps(rows)).fields == rows


def test_nan_is_null(read):
    assert read("a.jsonl", '{"input": NaN}').fields == [{"input": None}]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ('{"a": "cut', 'not valid JSON: unterminated string at `"cut`'),
        ('{"a": 1} oops', "not valid JSON: extra text at `oops`"),
        ('{"a": 1, "a": 2}', 'the key "a" occurs twice in one object; keep one'),
        ('{"a": 1, "a ": 2}', "two of the keys ['a', 'a '] differ only in spaces; keep one"),
        ('{"a": "\\ud83d"}', "\\ud83d is half of a character, probably of an emoji that was cut; remove it"),
        ('"text"', "the row is a string, but must be an object with named columns"),
        ('[{"role": "user"}]', "the row is a list, but must be an object with named columns"),
        ('{"a": ' + "9" * 5000 + "}", "a number has thousands of digits; put it in quotes"),
        ('{"a": ' + "[" * 100 + "]" * 100 + "}", DEEP),
        ('{"a": ' + "[" * 100_000, DEEP),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_line_is_one_broken_row_even_at_the_top(read, line, error):
    reading = read("a.jsonl", f'{line}\n{{"a": "\\ud83d\\ude00"}}\n')
    assert (reading.errors, reading.fields) == ([error, None], [{}, {"a": "😀"}])


def test_a_line_over_the_limit_is_one_broken_row(read):
    reading = read("a.jsonl", '{"a": "' + "x" * 32_000_000 + '"}\n{"a": 1}\n')
    assert reading.errors == ["the row is larger than the limit of 32,000,000 characters", None]
    assert reading.lines == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1}\n{"a": 2}\n]', "a.json, line 3: not valid JSON: expecting `,` or `]` at `{"),
        ('[\n{"a": 1},\n{"a":\n oops}]', "a.json, line 4: not valid JSON: expecting value at `oops}]`"),
        ('[\n{"a": 1},\n', "a.json, line 3: not valid JSON: expecting value at the end; it may have been cut short"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', "a.json: holds several lists of rows (train, test)"),
        ("[" * 100_000, f"a.json, line 1: {DEEP}"),
        ('{"prompt": ["a"], "completion": ["b", "c"]}', "a.json: its lists differ in length: prompt 1, completion 2"),
    ],
    ids=["comma", "value", "cut", "two lists", "deep", "uneven"],
)
def test_a_list_that_cannot_be_followed_is_refused_at_the_error(read, content, message):
    with pytest.raises(UserError) as raised:
        read("a.json", content)
    assert str(raised.value).startswith(message)


KEYS = st.text("abc", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(
    rows=st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=2, max_size=4),
    layout=st.sampled_from([("[", ",\n", "]"), ('{"n": 1e-07, "data": [\n', ",\n", "\n]}"), ("", "\n", "")]),
    indent=st.sampled_from([None, 2]),
    escape=st.booleans(),
    chunk=st.sampled_from([1, 7, 50, 10_000]),
)
def test_rows_come_back_as_written_wherever_the_reads_end(read, rows, layout, indent, escape, chunk):
    start, between, end = layout
    content = start + between.join(json.dumps(row, indent=indent, ensure_ascii=escape) for row in rows) + end
    with patch("lit_llm.data.reading.json_rows.CHUNK", chunk):
        assert read("a.json", content).fields == rows


def test_a_list_is_read_as_its_rows_are_asked_for_and_keeps_their_lines(write, monkeypatch):
    monkeypatch.setattr("lit_llm.data.reading.json_rows.CHUNK", 40)
    content = "[\n" + '{"a":\n 1234567},\n' * 5000
    write("a.json", content.encode() + b"\xff]")
    rows = open_source({"path": "a.json", "encoding": "utf-8"})["train"].rows(ReadingLog())

    assert [(row.line, row.fields) for row in islice(rows, 99)] == [(2 + 2 * n, {"a": 1234567}) for n in range(99)]
    with pytest.raises(UserError, match="line 10002: the byte 0xFF is not valid"):
        list(rows)

    write("a.json", content + '{"a":\n oops}]')
    with pytest.raises(UserError, match="line 10003: not valid JSON: expecting value at `oops}]`"):
        list(open_source({"path": "a.json"})["train"].rows(ReadingLog()))
