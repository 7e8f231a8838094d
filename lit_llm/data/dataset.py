"""The training, validation or test examples."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import xxhash

from lit_llm.batch import CHOSEN, REJECTED, Example
from lit_llm.data.features import Features
from lit_llm.data.flat import FlatExamples
from lit_llm.data.store import Corpus, flattened


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a corpus's examples, by their entries in it, which ascend."""

    name: str
    corpus: Corpus
    entries: np.ndarray
    weight: float = 1.0

    def column(self, name: str) -> np.ndarray:
        column = self.corpus.column(name)
        return column if len(self.entries) == len(column) else column[self.entries]

    @cached_property
    def rows(self) -> int:
        totals = self.corpus.totals
        return len(self.entries) if totals.examples == totals.kept_rows else int(self.starts_row().sum())

    def starts_row(self) -> np.ndarray:
        """[entries] Whether each is the first of its row."""
        return np.diff(self.column("row"), prepend=-1) != 0


class Split:
    """The examples of several parts, with one index across all of them."""

    def __init__(self, parts: Sequence[Part], features: Features | None = None) -> None:
        self.features = features
        self.parts = [part for part in parts if len(part.entries)]
        self.bounds = list(accumulate((len(part.entries) for part in self.parts), initial=0))

    def __len__(self) -> int:
        return self.bounds[-1]

    def __getitem__(self, index: int) -> Example:
        part, entry = self.locate(index)
        id_ = part.corpus.status(entry).feature_id if self.features else None
        frames = self.features[id_] if self.features and id_ else None
        return Example(part.corpus.sequences(entry), int(index), frames)

    def flat(self, indices: np.ndarray) -> FlatExamples:
        numbers = np.searchsorted(self.bounds, indices, side="right") - 1
        records = np.empty(len(indices), object)
        for number in np.unique(numbers):
            part = self.parts[number]
            is_own = numbers == number
            own = part.corpus.records(part.entries[indices[is_own] - self.bounds[number]])
            records[is_own] = np.fromiter(own, object)
        return flattened(records.tolist())

    def locate(self, index: int) -> tuple[Part, int]:
        number = bisect_right(self.bounds, index) - 1
        return self.parts[number], self.parts[number].entries.item(index - self.bounds[number])

    def holds(self, corpus: Corpus, entry: int) -> bool:
        return any(part.corpus is corpus and entry in part.entries for part in self.parts)

    def column(self, name: str) -> np.ndarray:
        columns = [part.column(name) for part in self.parts] or [np.zeros(0, np.int64)]
        return np.concatenate(columns) if len(columns) > 1 else columns[0]

    @property
    def digests(self) -> np.ndarray:
        """[examples] Each is equal for examples with the same tokens."""
        return self.column("digest")

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.column("length")

    @cached_property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def label_counts(self) -> tuple[int, int]:
        """The good and the bad examples of an epoch, in which a source counts as often as its weight says."""
        good, bad = (
            round(sum(part.weight * np.count_nonzero(part.column("side") == side) for part in self.parts))
            for side in (CHOSEN, REJECTED)
        )
        return good, bad

    @cached_property
    def fingerprint(self) -> str:
        """Equal for splits with the same tokens in the same order, wherever their files lie."""
        return xxhash.xxh3_128_hexdigest(self.column("digest").data)
