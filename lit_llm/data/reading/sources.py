"""What a source's path names: a data set, a sample, a file, a folder, a glob or a hub data set."""

import glob
import os
import re
from difflib import get_close_matches
from pathlib import Path

from datasets import Dataset, DatasetDict

from lit_llm.data.reading.file import type_suffix
from lit_llm.data.reading.file_table import READERS, UNREADABLE, FileTable, files_to_read
from lit_llm.data.reading.folder import is_visible, open_data_files, open_folder
from lit_llm.data.reading.hub import is_hub_clone, is_saved_dataset, open_hub, open_saved, split_tables
from lit_llm.data.reading.table import READING_OPTIONS, Table, refuse_options
from lit_llm.data.source import Source
from lit_llm.errors import UserError
from lit_llm.terminal import listing

SAMPLES = Path(__file__).parent.parent / "samples"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_source(source: Source, *, cache_dir: str | None = None) -> dict[str, Table]:
    """The source's tables by split: "train", "validation" and "test", of those that it has.

    With `split` set, that one split is the result's "train". Downloads from the hub go to `cache_dir`.
    """
    given = source.get("path")
    if isinstance(given, Dataset | DatasetDict):
        refuse_options(source, READING_OPTIONS, "dataset", "a Dataset")
        return split_tables("dataset", {"train": given} if isinstance(given, Dataset) else given, source.get("split"))
    if not isinstance(given, str | os.PathLike) or not given:
        found = "nothing" if given in (None, "") else f"a {type(given).__name__}"
        raise UserError(f"a source's `path` is a file, glob, folder, hub name or datasets.Dataset, but it is {found}")
    name = str(given)
    if name.startswith("sample:"):
        return open_files(name, {sample_path(name): name}, source)
    if "://" in name:  # The address is not repeated, since it may hold a password.
        raise UserError("a source's `path` cannot be an address; download the file, or give a hub name as owner/name")
    try:
        return open_path(name, Path(os.path.expanduser(name)), source, cache_dir)  # noqa: PTH111 (`~x` raises there)
    except OSError as error:
        raise UserError(f"{name}: cannot be read: {error.strerror}") from None


def open_path(name: str, path: Path, source: Source, cache_dir: str | None) -> dict[str, Table]:
    if path.is_file():
        return open_files(name, {path.absolute(): name}, source)
    if path.is_dir():
        if is_saved_dataset(path):
            return open_saved(name, path.absolute(), source)
        if is_hub_clone(path):
            return open_hub(name, source, cache_dir, clone=path.absolute())
        if "data_files" in source:
            return open_data_files(name, path.absolute(), source)
        return open_folder(name, path.absolute(), source)
    if path.exists():
        raise UserError(f"{name}: is a pipe or a device, but rows are read more than once; save them to a file")
    if re.search(r"[*?\[]", name):
        return open_files(name, matching_files(name, path), source)
    if "data_files" in source and name in ("json", "csv", "parquet", "text"):
        raise UserError(f"{name}: a file's type is detected, so give the file as `path`, without `data_files`")
    if is_hub_name(name):
        return open_hub(name, source, cache_dir)
    raise missing(name, path)


def open_files(name: str, paths: dict[Path, str], source: Source) -> dict[str, Table]:
    if source.get("split") not in (None, "train"):
        raise UserError(f'{name}: a file or glob has no split "{source["split"]}"; remove `split`, or name a folder')
    return {"train": FileTable(name, list(files_to_read(name, paths, source).values()))}


def sample_path(name: str) -> Path:
    samples = {f"sample:{path.stem}": path for path in sorted(SAMPLES.glob("*.jsonl"))}
    if name not in samples:
        raise UserError(f"{name}: no such sample; choose one of: {listing(samples, most=20)}")
    return samples[name]


def matching_files(name: str, pattern: Path) -> dict[Path, str]:
    matches = map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207 (it may be absolute)
    paths = {path.absolute(): str(path) for path in matches if path.is_file() and is_visible(path.name)}
    if not paths:
        raise UserError(f"{name}: no file matches this pattern (the working folder is {Path.cwd()})")
    return paths


def is_hub_name(name: str) -> bool:
    """`owner/name`, unless it has a file's suffix or its first part is a folder here."""
    path = Path(name)
    is_file_name = path.suffix.lower() == ".gz" or type_suffix(path) in READERS.keys() | UNREADABLE.keys()
    return bool(HUB_NAME.fullmatch(name)) and not is_file_name and not path.parent.is_dir()


def missing(name: str, path: Path) -> UserError:
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    close = get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    if close:
        return UserError(f"{name}: no such file or folder; did you mean {Path(name).with_name(close[0])}?")
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    hint = "; a hub data set is named as owner/name" if "/" not in name and not path.suffix else ""
    return UserError(f"{name}: no such file or folder{where}{hint}")
