"""One file on disk, gzipped or not, and the user's options for reading it."""

import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from lit_llm.errors import UserError

CHUNK = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"


def type_suffix(path: Path) -> str:
    """The suffix that tells the file's type: `.csv` for `Chats.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass
class File:
    """A file to read. Readers add their guesses to `notes` and `warnings`. `share_read` goes from 0 to 1."""

    path: Path
    name: str
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    share_read: Callable[[], float] = lambda: 0

    @property
    def suffix(self) -> str:
        return type_suffix(self.path)

    def note(self, guess: str) -> None:
        self.notes += (guess,)

    def error(self, cause: str, line: int | None = None, place: str = "line") -> UserError:
        return UserError(f"{self.name}, {place} {line}: {cause}" if line else f"{self.name}: {cause}")

    @contextmanager
    def stored(self) -> Iterator[BinaryIO]:
        """The bytes as they are on disk."""
        try:
            stream = self.path.open("rb")
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        size = max(os.fstat(stream.fileno()).st_size, 1)
        self.share_read = lambda: 1 if stream.closed else stream.tell() / size
        with stream:
            yield stream

    @contextmanager
    def content(self) -> Iterator[BinaryIO]:
        """The bytes, unzipped. Browsers unzip downloads and keep the name, so the content decides."""
        with self.stored() as stream:
            is_zipped = stream.read(2) == GZIP_MAGIC
            stream.seek(0)
            if not is_zipped:
                yield stream
                return
            try:
                with gzip.open(stream) as unzipped:
                    yield cast(BinaryIO, unzipped)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise self.error(f"the gzip file is damaged or cut short ({error}); fetch it again") from None

    @contextmanager
    def seekable_content(self) -> Iterator[BinaryIO]:
        """The content, for formats that seek. Seeking backwards in a gzip file would unzip it again from the start."""
        with self.content() as stream:
            if not isinstance(stream, gzip.GzipFile):
                yield stream
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy, CHUNK)
                copy.seek(0)
                yield copy

    def head(self, size: int) -> bytes:
        with self.content() as stream:
            return stream.read(size)
