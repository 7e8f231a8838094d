"""A tokenised source on disk. It has an entry for each example and each dropped row.

entries.arrow   each entry's `RowStatus`
tokens.bin      each example's sequences
NAME.index      one number for each entry, so that planning a run reads neither of those
dropped.jsonl   the dropped and truncated rows, as a run lists them
summary.json    the `Summary`, and the totals over all entries
"""

import json
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lit_llm.batch import CHOSEN, REJECTED, Example, Tokens
from lit_llm.data.checksums import mark_damaged
from lit_llm.data.flat import FlatExamples
from lit_llm.errors import UserError

_ENTRIES = "entries.arrow"
_TOKENS = "tokens.bin"
_DROPPED = "dropped.jsonl"
_SUMMARY = "summary.json"

_STATUS_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "file": pa.string(),
        "place": pa.string(),
        "line": pa.int64(),
        "dropped": pa.string(),
        "detail": pa.string(),
        "truncated": pa.bool_(),
        "feature_id": pa.string(),
    }
)
# `length` is 0 for a dropped row. `end` is where in tokens.bin the entry ends.
# Of the hashes, `digest` is of all tokens, `prompt` of those before the last answer, and `content` of the row's cells.
_INDEX = np.dtype(
    [
        ("row", "<i8"),
        ("content", "<u8"),
        ("prompt", "<u8"),
        ("side", "<i1"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("digest", "<u8"),
        ("end", "<i8"),
    ]
)
NO_PROMPT = 0
_INDEX_COLUMNS = _INDEX.names or ()
# In tokens.bin a sequence is this header, its ids and its loss mask. An example's sequences end with their checksum.
_HEADER = struct.Struct("<ii")  # length and side
_ID_BYTES = 4
_CHECKSUM_BYTES = 8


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

    def as_object(self, source: str | None = None) -> dict[str, object]:
        left_out = ("place",) if self.feature_id else ("place", "feature_id")
        fields = {name: value for name, value in self._asdict().items() if name not in left_out}
        return fields if source is None else {"source": source} | fields


@dataclass
class Summary:
    """What reading found out, kept so that a start from the cache reports the same as the first."""

    format: str
    uses_template: bool
    guesses: list[str]
    warnings: list[str]
    notes: dict[str, int]  # with the number of rows that each is about


@dataclass
class EntryTotals:
    """What a start needs to know of all entries, counted while they are written."""

    rows: int = 0  # kept or dropped
    kept_rows: int = 0
    examples: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    longest: int = 0  # the tokens of the longest sequence
    largest_id: int = 0

    def add(self, later: "EntryTotals") -> None:
        self.rows = max(self.rows, later.rows)
        self.kept_rows += later.kept_rows
        self.examples += later.examples
        self.truncated += later.truncated
        self.dropped = dict(Counter(self.dropped) + Counter(later.dropped))
        self.longest = max(self.longest, later.longest)
        self.largest_id = max(self.largest_id, later.largest_id)


class EntryBatch:
    """The entries of some whole rows, as they are stored. A worker makes it, and the writer only appends it."""

    def __init__(self, entries: Sequence[tuple[RowStatus, Example | None]], content_hashes: Mapping[int, int]) -> None:
        statuses = [status for status, _ in entries]
        sequences = [one for _, example in entries if example for one in example.sequences]
        self.statuses = pa.record_batch(list(zip(*statuses, strict=True)), _STATUS_SCHEMA)
        lines = [json.dumps(status.as_object()) + "\n" for status in statuses if status.dropped or status.truncated]
        self.dropped = "".join(lines).encode()
        self.tokens = bytearray()
        index = [
            (
                status.row,
                content_hashes.get(status.row, 0),
                _prompt_digest(example, status),
                example.side if example else CHOSEN,
                *self._append(example),
            )
            for status, example in entries
        ]
        self.index = np.array(index, _INDEX)
        self.totals = EntryTotals(
            rows=statuses[-1].row + 1,
            kept_rows=len({status.row for status, example in entries if example}),
            examples=sum(example is not None for _, example in entries),
            truncated=sum(status.truncated for status in statuses),
            dropped=dict(Counter(status.dropped for status in statuses if status.dropped)),
            longest=max((len(one.ids) for one in sequences), default=0),
            largest_id=int(np.concatenate([[0], *(one.ids for one in sequences)], dtype=np.int32).max()),
        )

    def _append(self, example: Example | None) -> tuple[int, int, int, int]:
        """Adds the example to `tokens`. Returns its length, targets, digest and end."""
        length = 0
        targets = 0
        digest = xxhash.xxh3_64()
        stored = bytearray()
        for one in example.sequences if example else ():
            content = one.ids.tobytes() + one.loss_mask.tobytes()
            length += len(one.ids)
            targets += int(np.count_nonzero(one.loss_mask))
            digest.update(content)
            stored += _HEADER.pack(len(one.ids), one.side) + content
        if example and example.side == REJECTED:
            digest.update(b"bad")  # the same tokens with another label are another example
        if stored:
            self.tokens += stored + xxhash.xxh3_64_digest(stored)
        return length, targets, digest.intdigest(), len(self.tokens)


def _prompt_digest(example: Example | None, status: RowStatus) -> int:
    """Of the tokens before the last run of targets, and the row's features. A document's first token is no prompt."""
    if example is None:
        return NO_PROMPT
    last = example.sequences[-1]
    loss_mask = last.loss_mask.tobytes()
    length = loss_mask.rfind(False, 0, loss_mask.rfind(True)) + 1
    if length <= 1:
        return NO_PROMPT
    return xxhash.xxh3_64_intdigest(last.ids[:length].tobytes() + (status.feature_id or "").encode(errors="replace"))


def flattened(records: Sequence[bytes]) -> FlatExamples:
    ids = []
    loss_masks = []
    sides = []
    ends = [0]
    for record in records:
        position = 0
        while position < len(record):
            length, side = _HEADER.unpack_from(record, position)
            mask_start = position + _HEADER.size + _ID_BYTES * length
            ids.append(record[position + _HEADER.size : mask_start])
            position = mask_start + length
            loss_masks.append(record[mask_start:position])
            sides.append(side)
        ends.append(len(sides))
    return FlatExamples(
        ids=np.frombuffer(b"".join(ids), np.int32),
        loss_mask=np.frombuffer(b"".join(loss_masks), np.bool_),
        bounds=list(accumulate(map(len, loss_masks), initial=0)),
        sides=sides,
        example_bounds=ends,
    )


class CorpusWriter(ExitStack):
    """Fills a folder for `Corpus`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.totals = EntryTotals()
        self._folder = folder
        self._batch_starts = [0]
        self._tokens = self._open(_TOKENS)
        self._dropped = self._open(_DROPPED)
        self._index = {name: self._open(f"{name}.index") for name in _INDEX_COLUMNS}
        self._statuses = self.enter_context(pa.ipc.new_file(self._open(_ENTRIES), _STATUS_SCHEMA))

    def write(self, batch: EntryBatch) -> None:
        batch.index["end"] += self._tokens.tell()
        for name, file in self._index.items():
            file.write(batch.index[name].tobytes())
        self._tokens.write(batch.tokens)
        self._dropped.write(batch.dropped)
        self._statuses.write_batch(batch.statuses)
        self._batch_starts.append(self._batch_starts[-1] + len(batch.index))
        self.totals.add(batch.totals)

    def finish(self, summary: Summary) -> None:
        saved = {"summary": asdict(summary), "totals": asdict(self.totals), "batch_starts": self._batch_starts}
        self._open(_SUMMARY).write(json.dumps(saved).encode())

    def _open(self, name: str) -> BinaryIO:
        return self.enter_context((self._folder / name).open("wb"))


class Corpus:
    """Reads the folder that `CorpusWriter` filled. Everything stays on disk until it is asked for."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        saved = json.loads((folder / _SUMMARY).read_bytes())
        self.summary = Summary(**saved["summary"])
        self.totals = EntryTotals(**saved["totals"])
        self._batch_starts: list[int] = saved["batch_starts"]
        # Read and not mapped: a mapping would grow the process by many pages for each example.
        self._tokens = pa.OSFile(str(folder / _TOKENS))

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.name, self.folder)  # a loader's workers open the files anew

    def __len__(self) -> int:
        return self._batch_starts[-1]

    def column(self, name: str) -> np.ndarray:
        """[entries] `row`, `content`, `prompt`, `side`, `length`, `targets` or `digest`."""
        return np.fromfile(self.folder / f"{name}.index", _INDEX[name])

    @cached_property
    def kept(self) -> np.ndarray:
        """The entries that hold an example. A document has one for each of its windows."""
        entries = np.arange(len(self), dtype=np.int32 if len(self) < 2**31 else np.int64)
        return entries if self.totals.examples == len(self) else entries[self.column("length") > 0]

    def sequences(self, entry: int) -> tuple[Tokens, ...]:
        return flattened(self.records(np.array([entry]))).sequences()

    def records(self, entries: np.ndarray) -> list[bytes]:
        """The stored sequences of each of `entries`, for `flattened`."""
        starts = np.where(entries > 0, self._ends[entries - 1], 0)
        stored = map(self._tokens.read_at, (self._ends[entries] - starts).tolist(), starts.tolist())
        records = []
        for one in stored:
            record = one[:-_CHECKSUM_BYTES]
            if one and not one.endswith(xxhash.xxh3_64_digest(record)):
                mark_damaged(self.folder)
                raise UserError(f"{self.name}: its cached tokens are damaged; repeat the command to make them again")
            records.append(record)
        return records

    def status(self, entry: int) -> RowStatus:
        number = bisect_right(self._batch_starts, entry) - 1
        [fields] = self._statuses.get_batch(number).slice(entry - self._batch_starts[number], 1).to_pylist()
        return RowStatus(**fields)

    def dropped_or_truncated(self) -> Iterator[RowStatus]:
        for number in range(self._statuses.num_record_batches):
            statuses = (RowStatus(**fields) for fields in self._statuses.get_batch(number).to_pylist())
            yield from (status for status in statuses if status.dropped or status.truncated)

    def write_dropped(self, file: BinaryIO) -> None:
        """Writes a line of JSON for each of `dropped_or_truncated`."""
        opening = f'{{"source": {json.dumps(self.name)}, '.encode()
        with (self.folder / _DROPPED).open("rb") as lines:
            file.writelines(opening + line[1:] for line in lines)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.memmap(self.folder / "end.index", _INDEX["end"], "r").view(np.ndarray)

    @cached_property
    def _statuses(self) -> pa.ipc.RecordBatchFileReader:
        return pa.ipc.open_file(pa.memory_map(str(self.folder / _ENTRIES)))
