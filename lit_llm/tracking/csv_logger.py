"""Metrics as a CSV file that is whole after every step.

Lightning's own buffers its rows, gives a step several of them, and deletes the file when a run is resumed.
"""

import csv
import io
import json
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
    """Writes `metrics.csv`, with a row for each step and a column for each tag, and texts to `texts.jsonl`."""

    def __init__(self, folder: str | Path, resumed_at: int | None = None) -> None:
        """Write nothing until there is something to log.

        Args:
            folder: The run folder.
            resumed_at: The steps done already; later rows are dropped. By default, the first logged step decides.
        """
        super().__init__(folder, resumed_at)
        self.path, self.texts_path = self.folder / "metrics.csv", self.folder / "texts.jsonl"
        self._columns = ["step"]
        self._last: Row = {}
        self._last_starts = self._size = 0
        self._opened = self._told = False

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """A table of steps has no place for them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        last = int(self._last.get("step", -1))
        step = last + 1 if step is None else step
        row = {tag: f"{float(value):.9g}" for tag, value in metrics.items()} | {"step": str(step)}
        with self._opened_at(step):
            if not self._last or step < int(self._last["step"]) or row.keys() - set(self._columns):
                rows = self._read()
                self._rewrite(rows | {step: rows.get(step, {}) | row})
            elif row["step"] == self._last["step"]:
                self._write_last(self._last | row, self._last_starts)
            else:
                self._write_last(row, self._size)

    @rank_zero_only
    def log_text(self, tag: str, text: str, step: int) -> None:
        with self._opened_at(step), self.texts_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "tag": tag, "text": text}) + "\n")

    @contextmanager
    def _opened_at(self, step: int) -> Iterator[None]:
        """Drop, once, what an attempt that was cut short wrote beyond its checkpoint. A full disk stops nothing."""
        if not self._opened:
            with self._forgiving():
                self._drop_after(step if self.resumed_at is None else self.resumed_at)
                self._opened = True
        with self._forgiving():
            yield

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._last = {}  # the file's end is uncertain, so the next row has it written anew
            if not self._told:
                terminal.warn(f"{self.path} could not be written, and will lack steps: {first_line(error)}")
                self._told = True

    def _drop_after(self, done: int) -> None:
        def is_kept(step: int) -> bool:
            return done > 0 and step <= done

        self._rewrite({step: row for step, row in self._read().items() if is_kept(step)})
        if self.texts_path.exists():
            kept = [line for line in _whole_lines(self.texts_path) if is_kept(_step_of(line))]
            with atomically(self.texts_path) as path:
                path.write_text("".join(kept), encoding="utf-8")

    def _read(self) -> dict[int, Row]:
        rows = csv.DictReader(_whole_lines(self.path)) if self.path.exists() else []
        filled = ({tag: value for tag, value in row.items() if tag and value} for row in rows)
        return {int(row["step"]): row for row in filled if row.get("step", "").isdecimal()}

    def _rewrite(self, by_step: dict[int, Row]) -> None:
        rows = [by_step[step] for step in sorted(by_step)]
        self._columns = list(dict.fromkeys([*self._columns, *(tag for row in rows for tag in row)]))
        lines = [self._line(row) for row in [{tag: tag for tag in self._columns}, *rows]]
        with atomically(self.path) as path:
            self._size = path.write_bytes(b"".join(lines))
        self._last, self._last_starts = rows[-1] if rows else {}, self._size - len(lines[-1])

    def _write_last(self, row: Row, place: int) -> None:
        with self.path.open("r+b") as file:
            file.seek(place)
            file.write(self._line(row))
            self._size = file.truncate()
        self._last, self._last_starts = row, place

    def _line(self, row: Row) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerow(row)
        return text.getvalue().encode()


def _whole_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return [line for line in file if line.endswith("\n")]


def _step_of(line: str) -> Any:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return float("inf")
