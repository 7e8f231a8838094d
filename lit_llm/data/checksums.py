"""Tells whether a cache entry's files are as they were written, and reads a large one only if its time has changed."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import xxhash

_CHECKSUMS = "checksums"
_ALWAYS_HASHED_BYTES = 1 << 20


def write_checksums(folder: Path) -> None:
    # A time in the past differs from that of any later write. An even second survives archives and all file systems.
    seconds = int(time.time()) // 2 * 2 - 60
    files = {}
    for file in sorted(folder.iterdir()):
        os.utime(file, (seconds, seconds))
        files[file.name] = [file.stat().st_size, seconds, _checksum(file)]
    (folder / _CHECKSUMS).write_text(json.dumps(files), encoding="utf-8")


def is_intact(folder: Path) -> bool:
    try:
        files = json.loads((folder / _CHECKSUMS).read_text(encoding="utf-8"))
        return bool(files) and all(_matches(folder / name, *facts) for name, facts in files.items())
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def mark_damaged(folder: Path) -> None:
    with suppress(OSError):
        (folder / _CHECKSUMS).unlink()


def _matches(file: Path, size: int, seconds: int, checksum: str) -> bool:
    stat = file.stat()
    if stat.st_size != size:
        return False
    if size <= _ALWAYS_HASHED_BYTES:
        return _checksum(file) == checksum
    if stat.st_mtime == seconds:
        return True
    if _checksum(file) != checksum:
        return False
    with suppress(OSError):  # It was only copied. With its time put back, the next start need not read it.
        os.utime(file, (seconds, seconds))
    return True


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
