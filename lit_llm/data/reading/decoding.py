"""From bytes to text: which encoding a file has, and where it breaks."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TextIO

import chardet

from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.table import MAX_ROW_CHARS

# Unicode, and only the code pages that Windows saves in. Offered all, a detector picks rare ones for short files.
UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
LATIN = ["cp1250", "cp1252", "cp1254"]
OTHER_SCRIPTS = ["cp874", "cp932", "cp949", "cp950", "cp1251", "cp1253", "cp1255", "cp1256", "gb18030"]
# Factors on chardet's confidence. A few Western accents fit the rarer Latin code pages by chance.
PRIORS: dict[str | None, float] = {"cp1252": 2}
SAMPLE_BYTES = 200_000  # as much as chardet reads
# chardet reports cp950 as big5hkscs, which has other characters for some punctuation.
NAMES = {"ascii": "UTF-8", "utf-8-sig": "UTF-8", "cp1252": "Windows-1252", "big5hkscs": "cp950"}


def set_encoding(file: File) -> None:
    """Guesses `file.encoding`, or checks the user's against the file's byte-order mark."""
    if not file.encoding:
        file.encoding = _guess_encoding(file)
        if not file.encoding.startswith("UTF"):
            file.warnings += (f"read as {file.encoding}, which is a guess; if letters look wrong, set `encoding`",)
        elif file.encoding != "UTF-8":
            file.note(f"read as {file.encoding}")
    elif file.head(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        marked = _detect(file, file.head(4))
        if not codecs.lookup(file.encoding).name.startswith(marked.lower()):
            raise file.error(f"its byte-order mark says {marked}, but `encoding` is {file.encoding}; remove `encoding`")


def _guess_encoding(file: File) -> str:
    sample = _sample(file)
    non_ascii = re.sub(r"[\x00-\x7f]+", "", sample.decode("utf-8", "surrogateescape"))
    valid = len(non_ascii.encode("utf-8", "ignore").decode())
    # Mostly UTF-8 is damaged UTF-8, and reading will say where. A code page would garble the valid part.
    if 2 * valid >= len(non_ascii) and b"\0" not in sample:
        return "UTF-8"
    return _detect(file, sample)


def _detect(file: File, sample: bytes) -> str:
    has_non_ascii_word = re.search(rb"[\x80-\xff]{4}", sample)  # Without one, "20 °C" must not be taken for Korean.
    offered = UNICODE + LATIN + (OTHER_SCRIPTS if has_non_ascii_word else [])
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=offered, compat_names=False)
    best = max(guesses, key=lambda guess: guess["confidence"] * PRIORS.get(guess["encoding"], 1))["encoding"]
    if best is None:
        raise file.error("this is not a text file; save it as JSON Lines, CSV, xlsx, Parquet or plain text")
    return NAMES.get(best, best.upper() if best.startswith("utf") else best)


def _sample(file: File) -> bytes:
    """The start of the file, and then its first lines that are not ASCII, however far in they are."""
    with file.content() as stream:
        sample = stream.read(1024)
        if b"\0" in sample:  # UTF-16 and UTF-32 cannot be split into lines as bytes.
            return sample
        sample += stream.readline(CHUNK)
        line_bytes = 0
        for piece in iter(partial(stream.readline, CHUNK), b""):
            line_bytes = 0 if piece.endswith(b"\n") or b"\r" in piece else line_bytes + len(piece)
            if not piece.isascii():
                sample += piece
            if len(sample) > SAMPLE_BYTES or line_bytes > MAX_ROW_CHARS:  # Such a line may be refused unread.
                break
    return sample.removesuffix(b"\x1a")  # Old Windows programs end a file with Ctrl-Z.


@contextmanager
def open_text(file: File) -> Iterator[TextIO]:
    """The text without a byte-order mark, and with `\\n` for every kind of line end."""
    encoding = file.encoding or "UTF-8"
    with file.content() as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
        except UnicodeDecodeError as error:
            cause = f"the byte 0x{error.object[error.start]:02X} is not valid {encoding}"
            advice = "fix it, or set `encoding` to the file's own"
            raise file.error(f"{cause}; {advice}", _first_undecodable_line(file, encoding)) from None
        except UnicodeError as error:
            raise file.error(f"is not {encoding} ({error}); set `encoding` to the file's own") from None


def _first_undecodable_line(file: File, encoding: str) -> int:
    line = 1
    with file.content() as stream, suppress(UnicodeDecodeError):
        for text in codecs.iterdecode(iter(partial(stream.readline, CHUNK), b""), encoding):
            line += text.count("\n")
    return line


def bounded_lines(text: TextIO) -> Iterator[str | None]:
    """The lines, with None for one that is over the limit, so that it is never held whole."""
    while line := text.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(CHUNK)
