"""From a source to its rows, as they were written. `formats` decides what the rows mean."""

from lit_llm.data.reading.sources import open_source
from lit_llm.data.reading.table import ReadingLog, Row, Table

__all__ = ["ReadingLog", "Row", "Table", "open_source"]
