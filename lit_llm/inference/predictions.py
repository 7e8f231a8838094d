"""The file that `predict` writes, and the journal with which it goes on after an interruption."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from lit_llm.data.reading import Row
from lit_llm.errors import require
from lit_llm.inference.batching import Completion

COLUMN = "prediction"

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?")


def require_writable(output: Path, rows: Iterable[Row]) -> None:
    require(output.suffix.lower() in (".jsonl", ".csv"), f"{output}: the output's name must end in .jsonl or .csv")
    require(not output.is_dir(), f"{output} is a folder; name a file for the output")
    require_not_input(output, {row.file for row in rows})


def require_not_input(output: Path, inputs: Iterable[str]) -> None:
    is_input = any(is_same_file(output, name) for name in inputs)
    require(not is_input, f"{output} is also the input, which would be lost; choose another output")


def is_same_file(output: Path, name: str) -> bool:
    path = Path(name).expanduser()
    return output.exists() and path.exists() and output.samefile(path)


def json_line(fields: dict[str, Any]) -> str:
    """A date becomes text. NaN, which pandas writes for an empty cell and JSON does not have, becomes null."""
    finite = {name: None if _is_no_number(value) else value for name, value in fields.items()}
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"


def csv_cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if value is None or _is_no_number(value):
        return ""
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _is_no_number(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


class PredictionFile(ExitStack):
    """Writes each row as soon as it and all before it are answered, so the file always holds the input's first rows.

    Every answer also goes into a journal beside the file, which is removed after the last row.

    Args:
        key: Stands for all that decides the answers. A journal with another key is discarded.

    Attributes:
        answers: By the row's number, beginning with those in the journal. None is for a row that cannot be answered.
    """

    def __init__(self, path: Path, rows: Sequence[Row], key: str) -> None:
        super().__init__()
        self.path = path
        self.rows = rows
        self.key = key
        self.written = 0
        self._journal_path = path.with_name(f".{path.name}.journal")
        self.answers: dict[int, Completion | None] = dict(self._read_journal())
        self._columns = list(dict.fromkeys([*(name for row in rows for name in row.fields), COLUMN]))
        self._is_csv = path.suffix.lower() == ".csv"

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._journal = self.enter_context(self._journal_path.open("a" if self.answers else "w", encoding="ascii"))
        self._journal.write("\n" if self.answers else f"{self.key}\n")  # a kill may have cut the last line short
        encoding = "utf-8-sig" if self._is_csv else "utf-8"  # Excel needs the byte-order mark
        self._file = self.enter_context(self.path.open("w", encoding=encoding, errors="backslashreplace", newline=""))
        if self._is_csv:
            csv.writer(self._file).writerow(map(csv_cell, self._columns))
        self._write_answered_rows()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self.written == len(self.rows):
            self._journal_path.unlink()

    def add(self, number: int, answer: Completion | None) -> None:
        self.answers[number] = answer
        if answer:
            print(json.dumps([number, *answer]), file=self._journal, flush=True)
        self._write_answered_rows()

    def _write_answered_rows(self) -> None:
        while self.written in self.answers:
            answer = self.answers[self.written]
            fields = self.rows[self.written].fields | {COLUMN: answer.text if answer else None}
            if self._is_csv:
                csv.writer(self._file).writerow(csv_cell(fields.get(name)) for name in self._columns)
            else:
                self._file.write(json_line(fields))
            self.written += 1
        self._file.flush()

    def _read_journal(self) -> Iterator[tuple[int, Completion]]:
        lines = self._journal_path.read_bytes().splitlines() if self._journal_path.is_file() else []
        for line in lines[1:] if lines[:1] == [self.key.encode()] else []:
            with suppress(ValueError, TypeError):
                number, text, stopped = json.loads(line)
                yield number, Completion(text, stopped)
