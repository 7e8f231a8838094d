"""What a row's columns mean: `choose_format` finds a source's `Format`, which turns each row into a `Record`."""

from lit_llm.data.formats.cells import has_column, is_true
from lit_llm.data.formats.detection import choose_format
from lit_llm.data.formats.format import Format

__all__ = ["Format", "choose_format", "has_column", "is_true"]
