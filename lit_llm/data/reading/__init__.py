"""From a source to its rows, as they were written. What the rows mean is the formats' business."""

from lit_llm.data.reading.sources import open_source
from lit_llm.data.reading.table import Note, Row, Table

__all__ = ["Note", "Row", "Table", "open_source"]
