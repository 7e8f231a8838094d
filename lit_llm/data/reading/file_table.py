"""A table made of files, and which reader each of them gets."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import xxhash

from lit_llm.data.reading.arrow import count_parquet, read_arrow, read_parquet
from lit_llm.data.reading.decoding import open_text, with_encoding
from lit_llm.data.reading.delimited import read_delimited
from lit_llm.data.reading.file import CHUNK, GZIP_MAGIC, File, type_suffix
from lit_llm.data.reading.grid import CellRow
from lit_llm.data.reading.json_rows import LINES_SUFFIXES, read_json
from lit_llm.data.reading.plain_text import read_plain_text
from lit_llm.data.reading.table import READING_OPTIONS, Note, Row, Table, refuse_options
from lit_llm.data.reading.workbook import read_workbook
from lit_llm.data.source import Source
from lit_llm.errors import UserError

Reader = Callable[[File, Note], Iterator[Row]]

READERS: dict[str, Reader] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    **dict.fromkeys([".csv", ".tsv", ".tab"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".arrow", ".feather"], read_arrow),
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], read_plain_text),
}
OPTIONS: dict[Reader, set[str]] = {
    read_json: {"encoding"},
    read_delimited: {"encoding", "delimiter"},
    read_plain_text: {"encoding", "delimiter"},
    read_workbook: {"subset"},
    read_parquet: set(),
    read_arrow: set(),
}
UNREADABLE = {
    **dict.fromkeys([".xls", ".xlsb", ".ods", ".numbers"], "save it as .xlsx or CSV"),
    **dict.fromkeys([".pdf", ".doc", ".docx", ".odt", ".rtf"], "save it as plain text"),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"], "unpack it first"),
}
JSON_ROWS_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
FILES_NAMED_PER_GUESS = 3


def reader_for(path: Path) -> Reader:
    return READERS.get(type_suffix(path), read_plain_text)


def files_to_read(name: str, paths: dict[Path, str], source: Source) -> dict[Path, File]:
    """Gives the files, which `paths` maps to their names, the source's options, after checking those."""
    for path, file_name in paths.items():
        if mend := UNREADABLE.get(suffix := type_suffix(path)):
            raise UserError(f"{file_name}: {suffix} files cannot be read; {mend}")
    usable = {option for path in paths for option in OPTIONS[reader_for(path)]}
    unusable = sorted(set(READING_OPTIONS) - usable)
    suffixes = " or ".join(sorted({type_suffix(path) or "text" for path in paths}))
    refuse_options(source, unusable, name, f"local {suffixes} files")
    encoding, delimiter = source.get("encoding"), source.get("delimiter")
    if encoding is not None:
        try:
            "a".encode(encoding)
        except LookupError:
            raise UserError(f'{name}: "{encoding}" is not an encoding; try utf-8, utf-16 or cp1252') from None
    if delimiter == "":
        raise UserError(f"{name}: `delimiter` is empty; remove it to have it guessed")
    if delimiter:  # Shells and unquoted YAML pass these escapes on as two characters.
        delimiter = delimiter.replace("\\t", "\t").replace("\\n", "\n").replace("\\r", "\r").replace("\r\n", "\n")
    return {path: File(path, file_name, encoding, delimiter, source.get("subset")) for path, file_name in paths.items()}


class FileTable(Table):
    def __init__(self, name: str, files: Sequence[File], notes: Sequence[str] = ()) -> None:
        self.name = name
        self._files = files
        self._notes = notes

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(ascii(list(self._notes)).encode())
        for file in self._files:
            with file.stored() as stream:
                while chunk := stream.read(CHUNK):
                    digest.update(chunk)
                digest.update(ascii((stream.tell(), file.name, file.encoding, file.delimiter, file.sheet)).encode())
        return digest.hexdigest()

    def rows(self, note: Note) -> Iterator[Row]:
        for guess in self._notes:
            note(f"{self.name}: {guess}")
        guesses: Counter[str] = Counter()

        def note_guess(file: File, guess: str) -> None:
            guesses[guess] += 1
            if guesses[guess] <= FILES_NAMED_PER_GUESS:  # A folder may hold thousands of files that are alike.
                note(f"{file.name}: {guess}")

        for file in self._files:
            yield from read_file(file, partial(note_guess, file))
        for guess, count in guesses.items():
            if count > FILES_NAMED_PER_GUESS:
                note(f"{self.name}, {count - FILES_NAMED_PER_GUESS:,} more of its files: {guess}")

    def size_hint(self) -> int | None:
        total = 0
        for file in self._files:
            if (estimate := estimate_rows(file)) is None:
                return None
            total += estimate
        return total


def read_file(file: File, note: Note) -> Iterator[Row]:
    if file.head(40).startswith(b"version https://git-lfs.github.com/spec"):
        raise file.fault("is a Git LFS pointer, and not the data; run `git lfs pull`")
    reader = reader_for(file.path)
    if "encoding" in OPTIONS[reader]:
        file = with_encoding(file, note)
    if file.suffix in ("", ".txt"):
        reader = reader_for_text(file, note)
    is_empty = True
    for row in reader(file, note):
        is_empty = False
        yield row
    if is_empty:
        note("has no rows")


def reader_for_text(file: File, note: Note) -> Reader:
    """Notepad adds .txt to JSON, and Excel saves tables under it. As prose, they would train the wrong thing."""
    with open_text(file) as text:
        head = text.read(4096)
    if not file.delimiter and JSON_ROWS_START.match(head):
        note("holds JSON, and was not read as plain text")
        return read_json
    for delimiter in [file.delimiter] if file.delimiter else "\t,;":
        header = CellRow(1, [cell.strip('"') for cell in head.lstrip().partition("\n")[0].split(delimiter)])
        if header.width > 1 and header.names_usual_columns and all(len(cell.split()) < 4 for cell in header.cells):
            note("holds a table, and was not read as plain text")
            return read_delimited
    return read_plain_text


def estimate_rows(file: File) -> int | None:
    """Scales up the number of rows that the start of the file seems to hold."""
    with file.stored() as stream:
        head = stream.read(CHUNK)
    reader = reader_for(file.path)
    if not head or head.startswith(GZIP_MAGIC):
        return None if head else 0
    if reader is read_parquet:
        return count_parquet(file)
    if reader is read_delimited:
        count = len(re.sub(rb'"[^"]*"', b"-", head).split(b"\n", 1)[-1].splitlines())
    elif reader is read_json and (first_key := re.match(rb'[^{]*\[\s*\{\s*("[^"]*")', head)):
        count = len(re.findall(rb"\{\s*" + re.escape(first_key[1]), head))
    elif file.suffix in LINES_SUFFIXES:
        count = sum(1 for line in head.splitlines() if line.strip())
    else:
        return None
    return round(count * file.path.stat().st_size / len(head))
