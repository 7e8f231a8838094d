"""A table made of files, and which reader each of them gets."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path

import xxhash

from lit_llm.data.reading.arrow import read_arrow, read_parquet
from lit_llm.data.reading.decoding import open_text, set_encoding
from lit_llm.data.reading.delimited import read_delimited
from lit_llm.data.reading.file import CHUNK, File, type_suffix
from lit_llm.data.reading.grid import CellRow
from lit_llm.data.reading.json_rows import read_json
from lit_llm.data.reading.plain_text import read_plain_text
from lit_llm.data.reading.stamp import Stamp
from lit_llm.data.reading.table import READING_OPTIONS, ReadingLog, Row, Table, refuse_options
from lit_llm.data.reading.workbook import read_workbook
from lit_llm.data.source import Source
from lit_llm.errors import UserError

Reader = Callable[[File], Iterator[Row]]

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
    """Checks the source's reading options, and gives them to each file. `paths` maps a file to its name in reports."""
    for path, file_name in paths.items():
        suffix = type_suffix(path)
        if suffix in UNREADABLE:
            raise UserError(f"{file_name}: {suffix} files cannot be read; {UNREADABLE[suffix]}")
    usable = {option for path in paths for option in OPTIONS[reader_for(path)]}
    unusable = sorted(set(READING_OPTIONS) - usable)
    suffixes = " or ".join(sorted({type_suffix(path) or "text" for path in paths}))
    refuse_options(source, unusable, name, f"local {suffixes} files")
    encoding = source.get("encoding")
    if encoding is not None:
        try:
            "a".encode(encoding)
        except LookupError:
            raise UserError(f'{name}: "{encoding}" is not an encoding; try utf-8, utf-16 or cp1252') from None
    delimiter = source.get("delimiter")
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

    def stamp(self) -> Stamp:
        options = [(file.name, file.encoding, file.delimiter, file.sheet) for file in self._files]
        return Stamp.of([file.path for file in self._files], [*self._notes, *options])

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(ascii(list(self._notes)).encode())
        for file in self._files:
            with file.stored() as stream:
                while chunk := stream.read(CHUNK):
                    digest.update(chunk)
                digest.update(ascii((stream.tell(), file.name, file.encoding, file.delimiter, file.sheet)).encode())
        return digest.hexdigest()

    def rows(self, log: ReadingLog) -> Iterator[Row]:
        log.notes += [f"{self.name}: {note}" for note in self._notes]
        files = list(map(copy, self._files))
        sizes = self.stamp().sizes
        total = max(sum(sizes), 1)
        done = 0
        for file, size in zip(files, sizes, strict=True):
            for row in read_file(file):
                log.share_read = (done + size * file.share_read()) / total
                yield row
            done += size
        log.notes += self._summarized((file, note) for file in files for note in file.notes)
        log.warnings += self._summarized((file, warning) for file in files for warning in file.warnings)

    def _summarized(self, guesses: Iterable[tuple[File, str]]) -> Iterator[str]:
        """Names only the first files with each guess, since a folder may hold thousands that are alike."""
        counts: Counter[str] = Counter()
        for file, guess in guesses:
            counts[guess] += 1
            if counts[guess] <= FILES_NAMED_PER_GUESS:
                yield f"{file.name}: {guess}"
        for guess, count in counts.items():
            if count > FILES_NAMED_PER_GUESS:
                yield f"{self.name}, {count - FILES_NAMED_PER_GUESS:,} more of its files: {guess}"


def read_file(file: File) -> Iterator[Row]:
    if file.head(40).startswith(b"version https://git-lfs.github.com/spec"):
        raise file.error("is a Git LFS pointer, and not the data; run `git lfs pull`")
    reader = reader_for(file.path)
    if "encoding" in OPTIONS[reader]:
        set_encoding(file)
    if file.suffix in ("", ".txt"):
        reader = reader_for_text(file)
    is_empty = True
    for row in reader(file):
        is_empty = False
        yield row
    if is_empty:
        file.note("has no rows")


def reader_for_text(file: File) -> Reader:
    """Notepad adds .txt to JSON, and Excel saves tables under it. As prose, they would train the wrong thing."""
    with open_text(file) as text:
        head = text.read(4096)
    if not file.delimiter and JSON_ROWS_START.match(head):
        file.note("holds JSON, and was not read as plain text")
        return read_json
    for delimiter in [file.delimiter] if file.delimiter else "\t,;":
        header = CellRow(1, [cell.strip('"') for cell in head.lstrip().partition("\n")[0].split(delimiter)])
        if header.width > 1 and header.names_usual_columns and all(len(cell.split()) < 4 for cell in header.cells):
            file.note("holds a table, and was not read as plain text")
            return read_delimited
    return read_plain_text
