"""A line over the limit is refused without reading the rest of it. Here the limit is small."""

import gzip
import json
from pathlib import Path

import pytest

from lit_llm import UserError
from lit_llm.data.reading.file_table import FileTable
from tests.data.preparing import numbered, numbers, prepare

LIMIT = 20_000
ROW = json.dumps(numbered([1])[0])
OPEN_ROW = '{"prompt": "q", "completion": "'


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    for module in ("decoding", "delimited", "json_rows", "plain_text"):
        monkeypatch.setattr(f"lit_llm.data.reading.{module}.MAX_ROW_CHARS", LIMIT)
        monkeypatch.setattr(f"lit_llm.data.reading.{module}.CHUNK", 1000)


@pytest.mark.parametrize("options", [{}, {"sample": 1}], ids=str)
@pytest.mark.parametrize(
    ("name", "start", "filler", "line"),
    [
        ("a.jsonl", OPEN_ROW, "x", 1),
        ("a.jsonl", OPEN_ROW, "é", 1),
        ("a.jsonl", '{"messages": [', '{"role": "user", "content": "q"},', 1),
        ("a.jsonl", f"{ROW}\n{OPEN_ROW}", "x", 2),
        ("a.jsonl", f"{ROW}\n" * 700 + OPEN_ROW, "x", 701),
        ("a.json", OPEN_ROW, "x", 1),
        ("a.json", f"[{ROW},\n{OPEN_ROW}", "x", 2),
        ("a.json", '[{"messages": [', '{"role": "user", "content": "q"},', 1),
        ("a.json", f'{{"data": [\n{ROW},\n{OPEN_ROW}', "x", 3),
        ("a.csv", "prompt,completion\nq,a\nq,", "x", 3),
        ("a.tsv", "prompt\tcompletion\nq\t", "x", 2),
        ("a.txt", "", "x ", 1),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_long_line_is_refused_before_its_end_is_reached(name, start, filler, line, options, monkeypatch):
    # The file is cut short, which is an error of its own for whoever reads that far.
    Path(f"{name}.gz").write_bytes(gzip.compress((start + filler * (50 * LIMIT // len(filler))).encode())[:-20])
    monkeypatch.setattr("lit_llm.data.reading.stamp._FINE_TICK", -1)
    monkeypatch.setattr(FileTable, "fingerprint", None)

    with pytest.raises(UserError, match=f"{name}.gz, line {line}: the row is larger than the limit"):
        prepare({"path": f"{name}.gz"} | options)


def test_a_long_line_can_still_be_skipped():
    Path("a.jsonl").write_text(OPEN_ROW + "x" * 3 * LIMIT + f'"}}\n{ROW}\n')

    prepared = prepare({"path": "a.jsonl", "skip_bad_rows": True})

    assert (numbers(prepared), prepared.row_counts.dropped) == ([1], {"bad row": 1})


@pytest.mark.parametrize("layout", ["[%s]", '{"data": [%s]}'])
def test_many_rows_on_one_long_line_are_no_long_row(layout):
    Path("a.json").write_text(layout % ", ".join([ROW] * 1500))

    assert prepare("a.json").row_counts.kept == 1500
