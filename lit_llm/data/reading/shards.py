"""Rows by their numbers from a split's Parquet files, which may be remote. Only their row groups are read."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import DownloadConfig
from datasets.utils.file_utils import xopen

from lit_llm.data.reading.arrow import batch_size_of


class ParquetShards:
    def __init__(self, urls: Sequence[str], token: str | None) -> None:
        self._urls = urls
        self._token = token

    def count(self) -> int:
        """The number of rows, from the files' footers."""
        total = 0
        for url in self._urls:
            with self._opened(url) as file:
                total += file.metadata.num_rows
        return total

    def take(self, numbers: np.ndarray | range) -> Iterator[pa.Table]:
        """The rows at the ascending `numbers`, as far as there are such rows."""
        start = 0
        for url in self._urls:
            if not len(numbers) or start > numbers[-1]:
                return
            with self._opened(url) as file:
                for group in range(file.num_row_groups):
                    end = start + file.metadata.row_group(group).num_rows
                    yield from _from_group(file, group, _between(numbers, start, end))
                    start = end

    @contextmanager
    def _opened(self, url: str) -> Iterator[pq.ParquetFile]:
        with xopen(url, "rb", download_config=DownloadConfig(token=self._token)) as stream:
            yield pq.ParquetFile(stream)


def _from_group(file: pq.ParquetFile, group: int, numbers: np.ndarray) -> Iterator[pa.Table]:
    if not len(numbers):
        return
    start = 0
    for batch in file.iter_batches(batch_size_of(file), row_groups=[group]):
        wanted = _between(numbers, start, start + len(batch))
        if len(wanted):
            yield pa.Table.from_batches([batch.take(wanted)])
        start += len(batch)
        if start > numbers[-1]:
            return


def _between(numbers: np.ndarray | range, start: int, end: int) -> np.ndarray:
    """Those of `numbers` from `start` to before `end`, counted from `start`."""
    return np.asarray(numbers[bisect_left(numbers, start) : bisect_left(numbers, end)], np.int64) - start
