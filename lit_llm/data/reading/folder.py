"""The data files of a folder, by split. Every file is reported, with its split or as left out."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from lit_llm.data.reading.file import type_suffix
from lit_llm.data.reading.file_table import READERS, FileTable, files_to_read
from lit_llm.data.reading.split_names import ALIASES, SPLITS, assign_splits, find_split, splits_in
from lit_llm.data.reading.table import Table
from lit_llm.data.source import Source, patterns_by_split
from lit_llm.errors import UserError
from lit_llm.terminal import listing

METADATA_FILES = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


def open_folder(name: str, folder: Path, source: Source) -> dict[str, Table]:
    paths = sorted(path.relative_to(folder) for path in visible_files(folder))
    data = [path for path in paths if type_suffix(path) in READERS and stem(path).lower() not in METADATA_FILES]
    if not data:
        found = f"only {listing(paths)}" if paths else "no files"
        raise UserError(f"{name}: the folder has {found}; name a file or a glob, or add data files such as .jsonl")
    others = sorted(set(paths) - set(data))
    notes = [f"left out what does not look like data: {listing(others)}"] if others else []
    wanted = source.get("split")
    if wanted is not None:
        groups = {"train": chosen_files(name, data, wanted)}
        unplaced = [path for path in data if not split_of(path) and path not in groups["train"]]
        if unplaced:
            notes.append(f"left out files that name no split: {listing(unplaced)}")
    else:
        groups = files_by_split(name, data)
    names = {folder / path: str(Path(name, path)) for group in groups.values() for path in group}
    files = files_to_read(name, names, source)
    return {
        split: FileTable(name, [files[folder / path] for path in group], [f"{split} is {listing(group)}", *notes])
        for split, group in groups.items()
    }


def open_data_files(name: str, folder: Path, source: Source) -> dict[str, Table]:
    """The files of the folder that `data_files` names."""
    patterns = patterns_by_split(source["data_files"])
    splits = (
        {"train": find_split(name, source["split"], patterns)} if "split" in source else assign_splits(name, patterns)
    )
    unused = [split for split in patterns if split not in splits.values() and "split" not in source]
    notes = [f"left out these splits: {listing(unused)}; set `split` to read one"] if unused else []
    options = source.copy()
    del options["data_files"]
    tables: dict[str, Table] = {}
    for ours, theirs in splits.items():
        paths = [path for pattern in patterns[theirs] for path in _matches(name, folder, pattern)]
        files = files_to_read(name, {folder / path: str(Path(name, path)) for path in paths}, options)
        tables[ours] = FileTable(name, list(files.values()), [f"{ours} is {listing(paths)}", *notes])
    return tables


def _matches(name: str, folder: Path, pattern: str) -> list[str]:
    if (folder / pattern).is_file():
        return [pattern]
    matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it may be absolute)
    paths = sorted(path for path in matches if (folder / path).is_file() and is_visible(Path(path).name))
    if not paths:
        present = listing(sorted(path.relative_to(folder) for path in visible_files(folder))) or "no files"
        raise UserError(f'{name}: data_files names "{pattern}", which no file matches; the folder has {present}')
    return paths


def visible_files(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse_folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [child for child in folders if is_visible(child) and Path(parent, child).resolve() not in seen]
        yield from (Path(parent, file) for file in files if is_visible(file))


def refuse_folder(error: OSError) -> None:
    raise UserError(f"{error.filename}: cannot be read: {error.strerror}")


def is_visible(name: str) -> bool:
    """Not hidden, nor the lock of an open workbook, nor metadata from a Mac's zip file."""
    return not name.startswith((".", "~$", "__MACOSX"))


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def split_of(path: Path) -> str | None:
    """A subfolder that is named just for a split decides, so `train/unit_test.jsonl` is for training."""
    for folder in path.parts[:-1]:
        if folder.lower() in ALIASES:
            return ALIASES[folder.lower()]
    named = {split for part in (*path.parts[:-1], stem(path)) for split in splits_in(part)}
    return named.pop() if len(named) == 1 else None


def files_by_split(name: str, paths: list[Path]) -> dict[str, list[Path]]:
    unplaced = [path for path in paths if not split_of(path)]
    if len(unplaced) == len(paths):
        return {"train": paths}
    if unplaced:
        placed = [path for path in paths if split_of(path)]
        raise UserError(
            f"{name}: some files name a split ({listing(placed, 3)}) and others do not ({listing(unplaced, 3)}); "
            f'rename or move them, set `split`, or train on them all with a glob such as "{Path(name, "**", "*")}"'
        )
    groups = {split: [path for path in paths if split_of(path) == split] for split in SPLITS}
    return {split: group for split, group in groups.items() if group}


def chosen_files(name: str, paths: list[Path], wanted: str) -> list[Path]:
    """The files of one split, which may also be any file or subfolder by its name."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(split_of(path) or stem(Path(path.parts[0])), []).append(path)
    if wanted == "train" and groups.keys().isdisjoint(SPLITS):
        return paths
    named = [path for path in paths if wanted in (path.parts[0], stem(path))]
    if named and wanted.lower() not in ALIASES:
        return named
    return groups[find_split(name, wanted, groups)]
