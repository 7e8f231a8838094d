"""A tokenised source: a memory-mapped Arrow file with an entry for each example and each dropped row."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lit_llm.batch import Example, Tokens

ENTRIES = "entries.arrow"
SUMMARY = "summary.json"

SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "file": pa.string(),
        "place": pa.string(),
        "line": pa.int64(),
        "dropped": pa.string(),
        "detail": pa.string(),
        "truncated": pa.bool_(),
        "feature_id": pa.string(),
        "kept": pa.bool_(),
        "length": pa.int64(),
        "longest": pa.int64(),
        "targets": pa.int64(),
        "largest_id": pa.int64(),
        "digest": pa.uint64(),
        "sides": pa.list_(pa.int8()),
        "ids": pa.list_(pa.list_(pa.int32())),
        "loss_mask": pa.list_(pa.list_(pa.bool_())),
    }
)


class RowStatus(NamedTuple):
    """Where a row came from, and what became of it."""

    row: int  # counted from 0 through the source
    file: str
    place: str  # "line" or "row"
    line: int
    dropped: str | None = None  # the reason
    detail: str | None = None
    truncated: bool = False
    feature_id: str | None = None

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place} {self.line}"

    def as_object(self, source: str) -> dict[str, object]:
        left_out = ("place",) if self.feature_id else ("place", "feature_id")
        return {"source": source} | {name: value for name, value in self._asdict().items() if name not in left_out}


@dataclass
class Summary:
    """What reading found out, kept so that a start from the cache reports the same as the first."""

    format: str
    uses_template: bool
    guesses: list[str]
    warnings: list[str]
    notes: dict[str, int]  # with the number of rows that each is about

    def save(self, folder: Path) -> None:
        (folder / SUMMARY).write_text(json.dumps(asdict(self)), encoding="utf-8")


def to_arrow(entries: Sequence[tuple[RowStatus, Example | None]]) -> pa.RecordBatch:
    statuses = {name: [getattr(status, name) for status, _ in entries] for name in RowStatus._fields}
    examples = [example.sequences if example else () for _, example in entries]
    columns = statuses | {
        "kept": [bool(sequences) for sequences in examples],
        "length": [sum(len(one.ids) for one in sequences) for sequences in examples],
        "longest": [max((len(one.ids) for one in sequences), default=0) for sequences in examples],
        "targets": [sum(np.count_nonzero(one.loss_mask) for one in sequences) for sequences in examples],
        "largest_id": [max((int(one.ids.max()) for one in sequences), default=0) for sequences in examples],
        "digest": [_digest(sequences) for sequences in examples],
        "sides": [[one.side for one in sequences] for sequences in examples],
        "ids": [[one.ids for one in sequences] for sequences in examples],
        "loss_mask": [[one.loss_mask for one in sequences] for sequences in examples],
    }
    return pa.RecordBatch.from_pydict(columns, SCHEMA)


def _digest(sequences: Sequence[Tokens]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(one.ids.tobytes() + one.loss_mask.tobytes() for one in sequences))


class Corpus:
    """Reads the folder that `preprocess.build` wrote. Tokens stay on disk until an example is asked for."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.summary = Summary(**json.loads((folder / SUMMARY).read_text(encoding="utf-8")))
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / ENTRIES))).read_all()

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.name, self.folder)  # a loader's workers map the file anew

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()

    @cached_property
    def kept(self) -> np.ndarray:
        """The entries that hold an example. A document has one for each of its windows."""
        return np.flatnonzero(self.column("kept"))

    def sequences(self, entry: int) -> tuple[Tokens, ...]:
        columns = (self._table[name][entry] for name in ("ids", "loss_mask", "sides"))
        return tuple(
            Tokens(ids.values.to_numpy(), loss_mask.values.to_numpy(zero_copy_only=False), side.as_py())
            for ids, loss_mask, side in zip(*columns, strict=True)
        )

    def status(self, entry: int) -> RowStatus:
        return RowStatus(*(self._table[name][entry].as_py() for name in RowStatus._fields))

    def dropped_or_truncated(self) -> Iterator[RowStatus]:
        statuses = self._table.select(RowStatus._fields)
        for batch in statuses.filter(~self.column("kept") | self.column("truncated")).to_batches():
            yield from (RowStatus(**fields) for fields in batch.to_pylist())

    def dropped(self) -> dict[str, int]:
        counts = self._table["dropped"].drop_null().value_counts().to_pylist()
        return {count["values"]: count["counts"] for count in counts}
