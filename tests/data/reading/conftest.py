from dataclasses import dataclass
from pathlib import Path

import pytest

from lit_llm.data.reading import ReadingLog, Row, open_source


@dataclass
class Reading:
    rows: list[Row]
    notes: list[str]
    warnings: list[str]

    @property
    def fields(self):
        return [row.fields for row in self.rows]

    @property
    def lines(self):
        return [row.line for row in self.rows]

    @property
    def errors(self):
        return [row.error for row in self.rows]


@pytest.fixture(scope="session")
def write():
    def write(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write


@pytest.fixture(scope="session")
def read(write):
    """Reads a source's training rows, after writing `content` to its path if there is any."""

    def read(path, content=None, **options):
        if content is not None:
            write(path, content)
        log = ReadingLog()
        table = open_source({"path": path, **options}, cache_dir="downloads")["train"]
        return Reading(list(table.rows(log)), log.notes, log.warnings)

    return read
