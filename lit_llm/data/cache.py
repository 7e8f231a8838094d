"""The cache of tokenised tables: finding an entry without reading its table, and making one that can be trusted."""

import errno
import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash
from filelock import FileLock, Timeout

from lit_llm import terminal
from lit_llm.data.checksums import is_intact, write_checksums
from lit_llm.data.reading import Table
from lit_llm.errors import UserError
from lit_llm.storage import cache_folder, partial_of, remove, replace

_ATTEMPTS = 3
_READ_ONLY = {errno.EROFS, errno.EACCES, errno.EPERM}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_NO_FOLDER = {errno.ENOTDIR, errno.EEXIST}
_FINGERPRINT = re.compile(rb"[0-9a-f]{32}")


def cached(name: str, table: Table, settings: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` has filled for this content of `table` and these `settings`, now or earlier."""
    try:
        try:
            return _Entry(cache_folder("tokens"), name, table, settings, build).get()
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
            terminal.warn(
                f"{name}: the cache cannot be written ({error.filename}: {error.strerror}), so its tokens are kept "
                "only for this run; set LIT_LLM_CACHE to a folder that can be written"
            )
        return _Entry(Path(_temporary_cache().name), name, table, settings, build).get()
    except OSError as error:
        if error.errno not in _READ_ONLY | _FULL | _NO_FOLDER:
            raise
        raise UserError(
            f"{name}: its tokens cannot be written to the cache ({error.filename}: {error.strerror}); "
            "make room there, or set LIT_LLM_CACHE to another folder"
        ) from None


@dataclass
class _Entry:
    """An entry lies at `root / key of the settings and the files' sizes / fingerprint of the content`."""

    root: Path
    name: str
    table: Table
    settings: object
    build: Callable[[Path], None]

    def get(self) -> Path:
        for _ in range(_ATTEMPTS):
            self._stamp = self.table.stamp()
            self._fingerprint: str | None = None
            sizes = self._stamp.sizes if self._stamp else None
            self._parent = self.root / _key(_code_version(), self.table.name, sizes, self.settings)
            # An entry appears whole, so reading one takes no lock, which a read-only cache could not give.
            folder = self._existing()
            if folder and is_intact(folder):
                return folder
            if folder:
                terminal.note(f"{self.name}: its cached tokens were damaged, and are made again")
            with self._locked():
                folder = self._existing()
                if not (folder and is_intact(folder)):
                    folder = self._built()
            if folder:
                return folder
            terminal.note(f"{self.name}: it changed while it was read")
        raise UserError(f"{self.name} changed each of the {_ATTEMPTS} times that it was read; let its writer finish")

    def _existing(self) -> Path | None:
        """A table is not hashed while no entry could match it, so that a broken row is refused without delay."""
        if not any(self._parent.glob("[!.]*")):
            return None
        self._fingerprint = self._fingerprint or self._recalled_fingerprint() or self._new_fingerprint()
        folder = self._parent / self._fingerprint
        return folder if folder.exists() else None

    def _built(self) -> Path | None:
        """The new entry, or None if the table changed meanwhile."""
        before = self._fingerprint
        if not before and not (self._stamp and self._stamp.is_settled):
            before = self._new_fingerprint()
        partial = partial_of(self._parent / "entry")
        remove(partial)
        partial.mkdir(parents=True)
        try:
            self.build(partial)
            after = before if before and not self._stamp else self._new_fingerprint()
            if before not in (None, after) or self.table.stamp() != self._stamp:
                return None
            write_checksums(partial)
            replace(partial, self._parent / after)
            return self._parent / after
        except OSError as error:
            error.filename = error.filename or str(self.root)  # a failed write names no file
            raise
        finally:
            remove(partial)

    def _recalled_fingerprint(self) -> str | None:
        with suppress(OSError):
            noted = (self.root / "fingerprints" / _key(self._stamp)).read_bytes() if self._stamp else b""
            if _FINGERPRINT.fullmatch(noted):
                return noted.decode()
        return None

    def _new_fingerprint(self) -> str:
        """Hashes the table, and notes the result under its stamp for later starts."""
        stamp = self.table.stamp()
        fingerprint = self.table.fingerprint()
        if stamp and stamp.is_settled and self.table.stamp() == stamp:
            with suppress(OSError):
                (self.root / "fingerprints").mkdir(exist_ok=True)
                (self.root / "fingerprints" / _key(stamp)).write_bytes(fingerprint.encode())
        return fingerprint

    def _locked(self) -> AbstractContextManager:
        lock = FileLock(self._parent.with_suffix(".lock"))
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            terminal.note(f"{self.name}: waiting for another process that is tokenising it")
            return lock.acquire()


def _key(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=ascii).encode())


@cache
def _code_version() -> list[str]:
    """The code that makes the ids is part of the key, so that an upgrade never meets stale tokens."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    ours = xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))
    return [ours, *map(version, ("transformers", "tokenizers", "jinja2", "chardet", "openpyxl"))]


@cache
def _temporary_cache() -> TemporaryDirectory:
    """It is removed when the process ends."""
    return TemporaryDirectory(prefix="lit-llm-tokens-", ignore_cleanup_errors=True)
