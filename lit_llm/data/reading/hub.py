"""Data sets that the `datasets` library opens: on the hub, cloned from it, or saved with `save_to_disk`."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import xxhash
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

from lit_llm.data.reading.arrow import DatasetTable
from lit_llm.data.reading.hub_download import Draw, HubDataset
from lit_llm.data.reading.split_names import assign_splits, find_split
from lit_llm.data.reading.stamp import Stamp
from lit_llm.data.reading.table import READING_OPTIONS, ReadingLog, Row, Table, refuse_options
from lit_llm.data.source import Source
from lit_llm.errors import UserError
from lit_llm.terminal import listing

CARD_WITH_SUBSETS = re.compile(r"---\s*\n(?:(?!---).*\n)*?configs:")


def is_saved_dataset(folder: Path) -> bool:
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def is_hub_clone(folder: Path) -> bool:
    """Whether the folder's dataset card says which files make up which subset and split."""
    card = folder / "README.md"
    return card.is_file() and bool(CARD_WITH_SUBSETS.match(card.read_text("utf-8", "ignore")))


def open_saved(name: str, folder: Path, source: Source) -> dict[str, Table]:
    refuse_options(source, READING_OPTIONS, name, "a saved data set")
    try:
        loaded = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{name}: the saved data set cannot be loaded: {error}") from None
    return split_tables(name, {"train": loaded} if isinstance(loaded, Dataset) else loaded, source.get("split"))


def open_hub(name: str, source: Source, cache_dir: str | None, clone: Path | None = None) -> dict[str, Table]:
    refuse_options(source, ["encoding", "delimiter"], name, "a hub data set")
    if clone:
        refuse_options(source, ["revision", "token"], name, "a local folder")
    hub = HubDataset(name, source, cache_dir, clone)
    split = source.get("split")
    if split and re.search(r"[\[+]", split):  # Such as train[:100] or train+test.
        return {"train": HubTable(hub, split) if hub.contents else DatasetTable(name, _load_whole(hub, split))}
    if hub.contents:
        tables = _by_split(name, hub.contents.splits, split, partial(HubTable, hub))
        if len(tables) < len(hub.contents.splits) or ("sample" in source and hub.contents.is_parquet):
            return tables
    return split_tables(name, _load_whole(hub, None), split)


def _load_whole(hub: HubDataset, expression: str | None) -> Dataset | DatasetDict:
    with hub.explained():
        return load_dataset(hub.path, split=expression, **hub.options)


def split_tables(name: str, splits: dict[str, Dataset], wanted: str | None) -> dict[str, Table]:
    return _by_split(name, splits, wanted, lambda split, notes: DatasetTable(name, splits[split], notes))


def _by_split(
    name: str, splits: Collection[str], wanted: str | None, table: Callable[[str, list[str]], Table]
) -> dict[str, Table]:
    if wanted is not None:
        return {"train": table(find_split(name, wanted, splits), [])}
    assigned = assign_splits(name, splits)
    notes = [f'took the split "{theirs}" for {ours}' for ours, theirs in assigned.items() if ours != theirs]
    unused = [split for split in splits if split not in assigned.values()]
    if unused:
        notes.append(f"left out these splits: {listing(unused)}; set `split` to read one")
    return {ours: table(theirs, notes) for ours, theirs in assigned.items()}


class HubTable(Table):
    """A split or a slice, which is fetched when it is first needed."""

    def __init__(self, hub: HubDataset, expression: str, notes: Sequence[str] = ()) -> None:
        self.name = hub.name
        self._hub = hub
        self._expression = expression
        self._notes = notes

    def stamp(self) -> Stamp | None:
        return self._fetched.stamp()

    def fingerprint(self) -> str:
        return self._fetched.fingerprint()

    def rows(self, log: ReadingLog) -> Iterator[Row]:
        return self._fetched.rows(log)

    def sampled(self, size: int, seed: int) -> Table:
        draw = self._hub.draw(self._expression, size, seed)
        return SampledTable(self, draw, self._notes) if draw else self

    @cached_property
    def _fetched(self) -> DatasetTable:
        part = self._hub.select(self._expression)
        return DatasetTable(self.name, _load_whole(self._hub, self._expression) if part is None else part, self._notes)


class SampledTable(DatasetTable):
    """The drawn rows of a split, each under its number in the whole."""

    def __init__(self, whole: Table, draw: Draw, notes: Sequence[str]) -> None:
        fetched = f"fetched only the {len(draw.numbers):,} sampled rows of {draw.total:,}"
        super().__init__(whole.name, draw.rows, [*notes, fetched])
        self._whole = whole
        self.sampled_from = draw.total
        self._numbers = draw.numbers
        self._draw = [draw.version, draw.total, draw.numbers]

    @property
    def unsampled(self) -> Table:
        return self._whole

    def fingerprint(self) -> str:
        """The rows' numbers decide the holdouts, and a format may look at rows that were not drawn."""
        return xxhash.xxh3_128_hexdigest(ascii([super().fingerprint(), self._draw]).encode())

    def rows(self, log: ReadingLog) -> Iterator[Row]:
        return (row._replace(line=number + 1) for row, number in zip(super().rows(log), self._numbers, strict=True))
