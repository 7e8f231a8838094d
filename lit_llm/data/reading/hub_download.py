"""Fetches a part of a hub data set. `datasets` alone prepares every split whole, whatever is asked for.

A part is kept beside the downloads of `datasets`, so that it is fetched once and can be read offline.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow as pa
import xxhash
from datasets import Dataset, DatasetBuilder, ReadInstruction
from datasets.arrow_writer import ArrowWriter
from datasets.data_files import DataFilesDict
from filelock import FileLock

from lit_llm import terminal
from lit_llm.data.reading.arrow import BATCH_ROWS
from lit_llm.data.reading.shards import ParquetShards
from lit_llm.data.reading.table import drawn_numbers
from lit_llm.data.source import Source
from lit_llm.errors import UserError
from lit_llm.storage import atomically

_FIXED_SLICE = re.compile(r"[^\[]+\[[\d_]*:[\d_]+\]")  # such as train[5:10], which the split's length cannot move


class Contents(NamedTuple):
    """What a data set holds, as far as that is known without its files."""

    version: str
    splits: list[str]
    is_parquet: bool


class Draw(NamedTuple):
    """A sample of a split's `total` rows, and their `numbers` in it."""

    rows: Dataset
    numbers: list[int]
    total: int
    version: str  # of the data set


class _NotFetched(Exception):
    """The hub is out of reach, and a part is not on disk."""


class HubDataset:
    def __init__(self, name: str, source: Source, cache_dir: str | None, clone: Path | None) -> None:
        self.name = name
        self._is_clone = clone is not None
        self.path = str(clone or name)
        self._token = source.get("token")
        self.options = {
            "name": source.get("subset"),
            "data_files": source.get("data_files"),
            "revision": source.get("revision"),
            "token": self._token,
            "cache_dir": cache_dir,
        }
        downloads = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser()
        selection = [source.get(option) for option in ("subset", "revision", "data_files")]
        self._folder = downloads / "lit-llm" / _key(self.path, *selection)
        self._lock = FileLock(self._folder.with_suffix(".lock"))

    @cached_property
    def contents(self) -> Contents | None:
        """None if no part can be fetched, or if that would save nothing, since all is on disk."""
        record = self._folder / "contents.json"
        noted = None
        with suppress(OSError, ValueError, TypeError):
            noted = Contents(*json.loads(record.read_bytes()))
        builder = self._builder
        if builder is None and (self._is_clone or noted is None):
            return None
        if builder is None:
            terminal.note(f"{self.name}: it cannot be loaded from the hub now, so what was fetched earlier is used")
            return noted
        if Path(builder.cache_dir, datasets.config.DATASET_INFO_FILENAME).exists():
            return None
        files = builder.config.data_files
        version = _key(builder.hash, builder.config_id, [(one, one.origin_metadata) for one in files.values()])
        is_parquet = builder.name == "parquet" and not (builder.config.filters or builder.config.columns)
        contents = Contents(version, list(map(str, files)), is_parquet)
        if contents != noted:
            with self.explained(), self._lock, atomically(record) as partial_record:
                partial_record.write_text(json.dumps(contents), encoding="utf-8")
        return contents

    def select(self, expression: str) -> Dataset | None:
        """The rows of a split, a slice such as `train[:100]`, or a sum of those. None if they are out of reach."""
        with self.explained(), suppress(_NotFetched):
            return datasets.concatenate_datasets([self._term(term.strip()) for term in expression.split("+")])
        return None

    def draw(self, split: str, size: int, seed: int) -> Draw | None:
        """A sample of the split. None if it cannot be had without all rows."""

        def fetch(folder: Path) -> None:
            shards = self._shards(split)
            total = shards.count()
            numbers = drawn_numbers(total, size, seed)
            (folder / "draw.json").write_text(json.dumps([numbers.tolist(), total]), encoding="utf-8")
            if size < total:
                self._write(folder, split, shards.take(numbers))

        if not (self.contents and self.contents.is_parquet and split in self.contents.splits):
            return None
        with self.explained(), suppress(_NotFetched):
            folder = self._part(fetch, split, "sample", size, seed)
            numbers, total = json.loads((folder / "draw.json").read_bytes())
            return Draw(_read(folder), numbers, total, self.contents.version) if size < total else None
        return None

    def _term(self, term: str) -> Dataset:
        assert self.contents
        split = term.partition("[")[0]
        # This refuses a term that is malformed or that names no split, before anything is fetched.
        _bounds(term, dict.fromkeys(self.contents.splits, sys.maxsize))
        if term != split and self.contents.is_parquet:
            return _read(self._part(partial(self._fetch_slice, term), term))
        if _FIXED_SLICE.fullmatch(term):
            rows = self._head(split, _bounds(term, {split: sys.maxsize}).stop)
        else:
            rows = _read(self._part(partial(self._fetch_split, split), split))
        wanted = _bounds(term, {split: len(rows)})
        return rows.select(wanted or []) if len(wanted) < len(rows) else rows

    def _fetch_split(self, split: str, folder: Path) -> None:
        self._builder_of(split).download_and_prepare(str(folder / "split"), verification_mode="no_checks")

    def _fetch_slice(self, term: str, folder: Path) -> None:
        split = term.partition("[")[0]
        shards = self._shards(split)
        length = sys.maxsize if _FIXED_SLICE.fullmatch(term) else shards.count()
        self._write(folder, split, shards.take(_bounds(term, {split: length})))

    def _head(self, split: str, count: int) -> Dataset:
        def fetch(folder: Path) -> None:
            self._write(folder, split, _first_tables(self._builder_of(split), split, count))

        return _read(self._part(fetch, split, "head", count))

    def _part(self, fetch: Callable[[Path], None], *what: object) -> Path:
        """The folder that `fetch` has filled, now or earlier."""
        assert self.contents
        folder = self._folder / self.contents.version / _key(*what)
        if folder.exists():
            return folder
        if self._builder is None:
            raise _NotFetched
        with self._lock:
            if not folder.exists():
                with atomically(folder) as partial_folder:
                    partial_folder.mkdir()
                    fetch(partial_folder)
        return folder

    def _write(self, folder: Path, split: str, tables: Iterable[pa.Table]) -> None:
        features = self._builder_of(split).info.features
        with ArrowWriter(features=features, path=str(folder / "rows.arrow")) as writer:
            for table in tables:
                writer.write_table(table)
            if features is None and not len(writer):
                writer.write_table(pa.table({}))
            writer.finalize()

    def _shards(self, split: str) -> ParquetShards:
        return ParquetShards(self._builder_of(split).config.data_files[split], self._token)

    def _builder_of(self, split: str) -> DatasetBuilder:
        """A builder that knows of one split only."""
        assert self._builder and self.contents
        builder = copy(self._builder)
        builder.info = builder.info.copy()
        builder.config = copy(builder.config)
        builder.config.data_files = DataFilesDict({split: builder.config.data_files[split]})
        first = self.contents.splits[0]
        if builder.info.features is None and split != first and not self.contents.is_parquet:
            # `datasets` infers the columns' types from the first split. If that is broken, this one is still of use.
            with suppress(ValueError):
                builder.info.features = self._head(first, 1).features
        return builder

    @cached_property
    def _builder(self) -> DatasetBuilder | None:
        """None if the files cannot be listed. Loading the whole data set then says why, or finds it on disk."""
        with suppress(Exception):
            builder = datasets.load_dataset_builder(self.path, **self.options)
            return builder if builder.config.data_files else None
        return None

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns any failure into an error for the user."""
        try:
            yield
        except Exception as error:  # The hub client, HTTP, fsspec and Arrow share no narrower base.
            cause = f"{error}: {error.__cause__}" if "generating the dataset" in str(error) else str(error)
            token = (self._token or "").strip()
            cause = cause.replace(token, "***") if token else cause
            what = "no such file or folder, and it did not load from the hub"
            if self._is_clone:
                what = "the data set cannot be loaded"
            advice = "Check `path`, `subset`, `split`, `data_files`, `revision` and `token`."
            # The original is dropped, because its traceback may show the token.
            raise UserError(f"{self.name}: {what}: {cause}\n{advice}") from None


def _first_tables(builder: DatasetBuilder, split: str, count: int) -> Iterator[pa.Table]:
    """The split's first rows. Each file is streamed by itself, since a stream of all reads ahead into the next."""
    for file in builder.config.data_files[split] if count else ():
        builder.config.data_files = DataFilesDict({split: [file]})
        for table in builder.as_streaming_dataset(split).with_format("arrow").iter(min(count, BATCH_ROWS)):
            yield table[:count]
            count -= len(table)
            if count <= 0:
                return


def _bounds(term: str, lengths: dict[str, int]) -> range:
    [rows] = ReadInstruction.from_spec(term).to_absolute(lengths)
    return range(rows.from_, rows.to)


def _read(folder: Path) -> Dataset:
    files = sorted(folder.rglob("*.arrow"))
    return datasets.concatenate_datasets([Dataset.from_file(str(file)) for file in files])


def _key(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())
