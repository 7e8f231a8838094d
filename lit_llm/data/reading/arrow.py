"""Rows from Arrow data: Parquet and Arrow files, and `datasets.Dataset`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from datasets import Dataset

from lit_llm.compat.datasets import history_hash
from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.stamp import Stamp
from lit_llm.data.reading.table import (
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    ReadingLog,
    Row,
    Table,
    characters_in,
    is_too_deep,
    named_row,
)
from lit_llm.errors import RowError, UserError

BATCH_ROWS = 1000
BATCH_BYTES = 8_000_000
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


class DatasetTable(Table):
    def __init__(self, name: str, dataset: Dataset, notes: Sequence[str] = ()) -> None:
        if dataset.format["type"] == "custom":
            raise UserError(f"{name}: a transform from `with_transform` cannot be cached; apply it with `map`")
        self.name = name
        self._dataset = dataset.with_format("arrow")
        self._notes = notes

    def stamp(self) -> Stamp | None:
        paths = [Path(file["filename"]).absolute() for file in self._dataset.cache_files]
        if not (paths and all(path.exists() for path in paths)):  # a mapped file outlives its name
            return None
        return Stamp.of(paths, [self.name, *self._notes, history_hash(self._dataset)])

    def fingerprint(self) -> str:
        # A Dataset's own fingerprint follows its history, and outlives an edit to its files.
        digest = xxhash.xxh3_128(ascii([self.name, *self._notes]).encode())
        for batch in bounded(self._dataset.iter(BATCH_ROWS)):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write(batch.combine_chunks())
            digest.update(sink.getvalue())
        return digest.hexdigest()

    def rows(self, log: ReadingLog) -> Iterator[Row]:
        log.notes += [f"{self.name}: {note}" for note in self._notes]
        for row in batch_rows(self.name, self._dataset.iter(BATCH_ROWS)):
            log.share_read = row.line / len(self._dataset)
            yield row


def read_parquet(file: File) -> Iterator[Row]:
    with refusing_damage(file, "Parquet"), file.seekable_content() as stream:
        parquet = pq.ParquetFile(stream, arrow_extensions_enabled=True, pre_buffer=False, buffer_size=CHUNK)
        yield from batch_rows(file.name, parquet.iter_batches(batch_size_of(parquet)))


def batch_size_of(parquet: pq.ParquetFile) -> int:
    groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    row_bytes = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows), default=0)
    return min(BATCH_BYTES // (row_bytes + 1) + 1, BATCH_ROWS)


def read_arrow(file: File) -> Iterator[Row]:
    with refusing_damage(file, "Arrow"), file.seekable_content() as stream:
        if file.head(6) == b"ARROW1":
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from batch_rows(file.name, batches)


@contextmanager
def refusing_damage(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise file.error(f"not a readable {kind} file ({error})") from None


def bounded(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[pa.Table | pa.RecordBatch]:
    """The batches, cut into ones of about `BATCH_BYTES` and at most `BATCH_ROWS`."""
    for batch in batches:
        rows = min(BATCH_BYTES * len(batch) // (batch.nbytes + 1) + 1, BATCH_ROWS)
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def batch_rows(name: str, batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[Row]:
    number = 0
    for batch in bounded(batches):
        columns = batch.schema.names
        repeated = [column for column in columns if columns.count(column) > 1]
        if repeated:
            raise UserError(f'{name}: several columns are named "{repeated[0]}"; rename or remove one')
        types = batch.schema.types
        may_be_too_large = batch.nbytes > MAX_ROW_CHARS
        for fields in python_rows(batch):
            number += 1
            try:
                if may_be_too_large and characters_in(fields) > MAX_ROW_CHARS:
                    raise RowError(TOO_LARGE)
                restored = {column: restore(fields[column], kind) for column, kind in zip(columns, types, strict=True)}
                yield named_row(name, number, "row", restored)
            except RowError as error:
                yield Row(name, number, "row", {}, str(error))


@dataclass(frozen=True)
class OutOfRange:
    """Stands for a date or a time that Python cannot hold. That is an error only if its column is used."""

    kind: str


def python_rows(batch: pa.Table | pa.RecordBatch) -> list[dict[str, Any]]:
    with suppress(OverflowError, ValueError):
        return batch.to_pylist()
    columns = [list(map(python_value, column)) for column in batch.columns]
    return [dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True)]


def python_value(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except UnicodeDecodeError:
        raise
    except (OverflowError, ValueError):
        return OutOfRange(str(scalar.type))


def restore(value: Any, kind: pa.DataType) -> Any:
    """The value as it was written.

    Arrow gives every struct of a column the keys of all of them, filled with nulls, which a chat template
    would render into a tool's schema. A null inside a JSON value was written, and stays.
    """
    if value is None or isinstance(value, OutOfRange):
        return value
    if isinstance(kind, pa.JsonType):
        return decode_json(value)
    if isinstance(kind, pa.StructType):
        return {key: restore(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        return {key: restore(item, kind.item_type) for key, item in value}
    if isinstance(kind, LISTS) and not pa.types.is_primitive(kind.value_type):
        return [restore(item, kind.value_type) for item in value]
    return value


def decode_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError:
        return text  # `datasets` can leave a bare string in such a column, and reads it back as one.
    if is_too_deep(value, text):
        raise RowError(TOO_DEEP)
    return value
