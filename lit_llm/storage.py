"""Files that appear whole or not at all, and the cache folder."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_llm.errors import require


def require_local(path: str | Path | None, setting: str) -> None:
    """`Path` would make `s3://bucket` a local folder `s3:`. A Windows drive has only one letter."""
    is_url = re.match(r"(\w+::)*[A-Za-z][\w+.-]+:[/\\]", str(path or ""))
    require(not is_url, f"{setting} must be a folder on a disk, not a URL; mount the bucket, or copy the folder later")


def cache_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lit-llm"
    return Path(os.environ.get("LIT_LLM_CACHE") or default).expanduser()


def cache_folder(kind: str) -> Path:
    folder = cache_home() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a place beside `path` to write a file or folder in, which replaces `path` if all goes well.

    The place is the same each time, so what a killed writer left is cleared by the next. Writers must take turns.
    """
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        replace(partial, path)
    finally:
        remove(partial)


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def replace(new: Path, path: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside first: `path` is never half deleted."""
    old = path.with_name(f".{path.name}.old")
    remove(old)
    if path.exists() and (new.is_dir() or path.is_dir()):
        path.replace(old)
    new.replace(path)
    remove(old)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
