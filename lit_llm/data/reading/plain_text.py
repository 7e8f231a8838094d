"""Documents from plain text: the whole file, each line, or what lies between delimiters."""

from collections.abc import Iterator
from statistics import median_low
from typing import TextIO

from lit_llm.data.reading.decoding import open_text
from lit_llm.data.reading.file import CHUNK, File
from lit_llm.data.reading.table import MAX_ROW_CHARS, TOO_LARGE, Row

# Longer than the usual paragraph of prose that is not wrapped, which belongs with its neighbours.
DOCUMENT_LINE_CHARS = 1000


def read_plain_text(file: File) -> Iterator[Row]:
    delimiter = file.delimiter or guess_delimiter(file)
    with open_text(file) as text:
        for line, piece in pieces(text, delimiter):
            if piece is None:
                yield Row(file.name, line, "line", {}, f"{TOO_LARGE}; set `delimiter` to what separates the documents")
            elif piece.strip():
                # Blank lines around a document go, but its first line keeps its indent.
                start = piece.rfind("\n", 0, len(piece) - len(piece.lstrip())) + 1
                yield Row(file.name, line + piece.count("\n", 0, start), "line", {"text": piece[start:].rstrip()})


def guess_delimiter(file: File) -> str | None:
    with open_text(file) as text:
        lengths = [len(line) for line in text.read(CHUNK).split("\n") if line.strip()]
    if lengths and median_low(lengths) >= DOCUMENT_LINE_CHARS:
        file.note("read each line as a document, since the lines are long; set `delimiter` to split it otherwise")
        return "\n"
    file.note("read as one document; set `delimiter` to split it, as in \\n for lines or \\n\\n for paragraphs")
    return None


def pieces(text: TextIO, delimiter: str | None) -> Iterator[tuple[int, str | None]]:
    """The text between delimiters, with its first line. A piece that is over the limit is None."""
    line = 1
    rest = ""
    is_skipping = False
    while chunk := text.read(CHUNK):
        *whole, rest = (rest + chunk).split(delimiter) if delimiter else [rest + chunk]
        for piece in whole:
            if not is_skipping:
                yield line, piece if len(piece) <= MAX_ROW_CHARS else None
            is_skipping = False
            line += piece.count("\n") + (delimiter or "").count("\n")
        if is_skipping or len(rest) > MAX_ROW_CHARS + len(delimiter or ""):
            if not is_skipping:
                yield line, None
            if not delimiter:
                return
            is_skipping = True
            # The end is kept, since it may be the start of a delimiter.
            line += rest[: -len(delimiter)].count("\n")
            rest = rest[-len(delimiter) :]
    if not is_skipping:
        yield line, rest if len(rest) <= MAX_ROW_CHARS else None
