"""From bytes to text: which encoding a file has, and where it breaks."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TextIO

from charset_normalizer import from_bytes

from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.table import MAX_ROW_CHARS, Note

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
# What Windows saves in where the script is not Latin. Offered every code page, a detector picks freaks.
OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950"]
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19]")
SAMPLE_BYTES = 1 << 16


def with_encoding(file: File, note: Note) -> File:
    """`file` with its encoding settled: by the user, by a byte-order mark, or by a guess."""
    head = file.head(SAMPLE_BYTES)
    marked = next((encoding for mark, encoding in MARKS.items() if head.startswith(mark)), None)
    if file.encoding:
        if marked and not codecs.lookup(file.encoding).name.startswith(marked.lower()):
            raise file.fault(f"its byte-order mark says {marked}, but `encoding` is {file.encoding}; remove `encoding`")
        return file
    encoding = marked or unmarked_utf16(head)
    sample = head.decode(encoding or "latin-1", "ignore")
    if len(CONTROL_CHARACTERS.findall(sample)) > max(2, len(sample) / 50):
        raise file.fault("this is not a text file; save it as JSON Lines, CSV, xlsx, Parquet or plain text")
    encoding = encoding or guess_encoding(file)
    if encoding != "UTF-8":
        note(f"read as {encoding}")
    return replace(file, encoding=encoding)


def unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, every space, digit and line end has a zero byte, always on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(2, len(head) / 100) or min(even, odd) * 4 > max(even, odd):
        return None
    return "UTF-16-LE" if odd > even else "UTF-16-BE"


def guess_encoding(file: File) -> str:
    if undecodable(file, "UTF-8") is None:
        return "UTF-8"
    sample = non_ascii_lines(file)
    text = sample.decode("utf-8", "surrogateescape")
    invalid = len(re.findall("[\udc80-\udcff]", text))
    valid = len(re.findall("[^\x00-\x7f]", text)) - invalid
    if valid >= invalid:
        return "UTF-8"  # Damaged, and reading will say where. Any other choice would garble the sound part.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    # Western text has accents among plain letters. Other scripts have whole words of high bytes.
    if sum(run for run in runs if run > 3) < sum(runs) / 3:
        return "UTF-8" if valid * 10 >= invalid else "Windows-1252"
    match = from_bytes(sample, cp_isolation=OTHER_SCRIPTS).best()
    return match.encoding if match else "UTF-8"


def non_ascii_lines(file: File) -> bytes:
    """The first lines that say anything about the encoding."""
    sample = bytearray()
    with file.content() as stream:
        while len(sample) < CHUNK and (line := stream.readline(CHUNK)):
            if not line.isascii():
                sample += line
    return bytes(sample)


def undecodable(file: File, encoding: str) -> tuple[int, int] | None:
    """The line and the value of the first byte that is not valid in `encoding`."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in file.chunks():
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding if "utf" in error.encoding else encoding, "ignore")
        return line + before.count("\n"), error.object[error.start]
    return None


@contextmanager
def open_text(file: File) -> Iterator[TextIO]:
    """The text without a byte-order mark, and with `\\n` for every kind of line end."""
    encoding = file.encoding or "UTF-8"
    with file.content() as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
        except UnicodeDecodeError:
            line, byte = undecodable(file, encoding) or (1, 0)
            cause = f"the byte 0x{byte:02X} is not valid {encoding}; mend it, or set `encoding` to the file's own"
            raise file.fault(cause, line) from None
        except UnicodeError as error:
            raise file.fault(f"is not {encoding} ({error}); set `encoding` to the file's own") from None


def bounded_lines(text: TextIO) -> Iterator[str | None]:
    """The lines, with None for one that is over the limit, so that it is never held whole."""
    while line := text.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(CHUNK)
