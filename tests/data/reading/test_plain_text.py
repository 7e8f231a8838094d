from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.py", "notes"])
def test_prose_or_code_is_one_document(read, name):
    reading = read(name, "\r\n  def f():\r\n\r\n      pass\r\n")
    assert (reading.fields, reading.lines) == ([{"text": "  def f():\n\n      pass"}], [2])
    assert reading.notes[0].startswith(f"{name}: read as one document; set `delimiter`")


def test_long_lines_are_a_document_each(read):
    reading = read("a.txt", "a" * 5000 + "\n\nstub\n" + "b" * 1000 + "\n")
    assert (reading.fields, reading.lines) == (
        [{"text": "a" * 5000}, {"text": "stub"}, {"text": "b" * 1000}],
        [1, 3, 4],
    )
    assert reading.notes[0].startswith("a.txt: read each line as a document")


@pytest.mark.parametrize("delimiter", ["\n\n", "\\n\\n", "\r\n\r\n"])
def test_a_delimiter_overrides_the_guess(read, delimiter):
    reading = read("a.txt", "a\r\nb\r\n\r\n\r\nc\r\n", delimiter=delimiter)
    assert (reading.fields, reading.lines, reading.notes) == ([{"text": "a\nb"}, {"text": "c"}], [1, 5], [])


@settings(derandomize=True, deadline=None, database=None)
@given(heights=st.lists(st.integers(1, 9), min_size=1, max_size=5), chunk=st.integers(1, 30))
def test_only_documents_over_the_limit_are_broken_wherever_the_reads_end(read, heights, chunk):
    documents = ["\n".join("x" * height) for height in heights]
    with patch.multiple("lit_llm.data.reading.plain_text", CHUNK=chunk, MAX_ROW_CHARS=9):
        reading = read("a.txt", "\n---\n".join(documents), delimiter="\n---\n")
    assert reading.fields == [{"text": text} if len(text) <= 9 else {} for text in documents]
    assert reading.lines == [1 + sum(heights[:index]) + index for index in range(len(heights))]
