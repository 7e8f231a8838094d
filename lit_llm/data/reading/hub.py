"""Data sets that the `datasets` library opens: on the hub, cloned from it, or saved with `save_to_disk`."""

import re
from pathlib import Path

from datasets import Dataset, load_dataset, load_from_disk

from lit_llm.data.reading.arrow import DatasetTable
from lit_llm.data.reading.split_names import assign_splits, find_split
from lit_llm.data.reading.table import READING_OPTIONS, Table, refuse_options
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
    split = source.get("split")
    token = source.get("token")
    is_expression = bool(split and re.search(r"[\[+]", split))  # Such as train[:100] or train+test.
    try:
        loaded = load_dataset(
            str(clone or name),
            name=source.get("subset"),
            split=split if is_expression else None,
            revision=source.get("revision"),
            token=token,
            cache_dir=cache_dir,
        )
    except Exception as error:  # The hub client, HTTP, fsspec and Arrow share no narrower base.
        cause = f"{error}: {error.__cause__}" if "generating the dataset" in str(error) else str(error)
        cause = cause.replace(token.strip(), "***") if token and token.strip() else cause
        what = "the data set cannot be loaded" if clone else "no such file or folder, and it did not load from the hub"
        # The original is dropped, because its traceback may show the token.
        raise UserError(f"{name}: {what}: {cause}\nCheck `path`, `subset`, `split`, `revision` and `token`.") from None
    return {"train": DatasetTable(name, loaded)} if is_expression else split_tables(name, loaded, split)


def split_tables(name: str, splits: dict[str, Dataset], wanted: str | None) -> dict[str, Table]:
    if wanted is not None:
        return {"train": DatasetTable(name, splits[find_split(name, wanted, splits)])}
    assigned = assign_splits(name, splits)
    notes = [f'took the split "{theirs}" for {ours}' for ours, theirs in assigned.items() if ours != theirs]
    unused = [split for split in splits if split not in assigned.values()]
    if unused:
        notes.append(f"left out these splits: {listing(unused)}; set `split` to read one")
    return {ours: DatasetTable(name, splits[theirs], notes) for ours, theirs in assigned.items()}
