"""Metrics as a CSV file that is complete after every step.

Lightning's CSVLogger buffers its rows, gives a step several rows, and deletes the file when a run is resumed.
"""

import csv
import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lit_llm import terminal
from lit_llm.errors import first_line
from lit_llm.storage import atomically
from lit_llm.tracking.base import RunLogger

Row = dict[str, str]


class CsvLogger(RunLogger):
    """Writes `metrics.csv`, with a row for each step and a column for each tag, and texts to `texts.jsonl`.

    Rows after step `resumed_at` are dropped. If `resumed_at` is None, the first logged step takes its place.
    """

    def __init__(self, folder: str | Path, resumed_at: int | None = None) -> None:
        super().__init__(folder, resumed_at)
        self.path = self.folder / "metrics.csv"
        self.texts_path = self.folder / "texts.jsonl"
        self._columns = ["step"]
        self._last_row: Row = {}
        self._has_started = False
        self._has_warned = False

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """A table of steps has no place for hyperparameters."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if step is None:
            step = int(self._last_row.get("step", -1)) + 1
        row = {tag: f"{float(value):.9g}" for tag, value in metrics.items()} | {"step": str(step)}
        self._drop_stale_steps(step)
        with self._warning_on_error():
            if self._last_row and step >= int(self._last_row["step"]) and row.keys() <= set(self._columns):
                self._append(row)
            else:
                rows = self._read()
                rows.setdefault(step, {}).update(row)
                self._rewrite(rows)

    @rank_zero_only
    def log_text(self, tag: str, text: str, step: int) -> None:
        self._drop_stale_steps(step)
        with self._warning_on_error(), self.texts_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "tag": tag, "text": text}) + "\n")

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        """A full disk does not stop training."""
        try:
            yield
        except OSError as error:
            self._last_row = {}  # the file's end is now unknown, so the next row rewrites the file
            if not self._has_warned:
                terminal.warn(f"{self.path} could not be written, and will lack steps: {first_line(error)}")
            self._has_warned = True

    def _drop_stale_steps(self, first_step: int) -> None:
        """Drop, once, what an interrupted attempt logged after its checkpoint. A fresh start drops everything."""
        if self._has_started:
            return
        last_kept = (first_step if self.resumed_at is None else self.resumed_at) or -math.inf
        with self._warning_on_error():
            self._rewrite({step: row for step, row in self._read().items() if step <= last_kept})
            if self.texts_path.exists():
                kept = [line for line in _complete_lines(self.texts_path) if _step_of(line) <= last_kept]
                with atomically(self.texts_path) as path:
                    path.write_text("".join(kept), encoding="utf-8")
            self._has_started = True

    def _read(self) -> dict[int, Row]:
        rows = csv.DictReader(_complete_lines(self.path)) if self.path.exists() else []
        filled = ({tag: value for tag, value in row.items() if tag and value} for row in rows)
        return {int(row["step"]): row for row in filled if row.get("step", "").isdecimal()}

    def _rewrite(self, by_step: dict[int, Row]) -> None:
        rows = [by_step[step] for step in sorted(by_step)]
        self._columns = list(dict.fromkeys([*self._columns, *(tag for row in rows for tag in row)]))
        header = {tag: tag for tag in self._columns}
        with atomically(self.path) as path:
            path.write_bytes(b"".join(self._line(row) for row in [header, *rows]))
        self._last_row = rows[-1] if rows else {}

    def _append(self, row: Row) -> None:
        """Add `row` to the file, or merge it into the last row if that has the same step."""
        with self.path.open("r+b") as file:
            file.seek(0, io.SEEK_END)
            if row["step"] == self._last_row["step"]:
                file.seek(-len(self._line(self._last_row)), io.SEEK_END)
                row = self._last_row | row
            file.write(self._line(row))
            file.truncate()
        self._last_row = row

    def _line(self, row: Row) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerow(row)
        return text.getvalue().encode()


def _complete_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return [line for line in file if line.endswith("\n")]


def _step_of(line: str) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf
