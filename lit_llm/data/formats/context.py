"""What the readers of one row share: the source's settings, and what they find beside the row's record."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, is_empty
from lit_llm.data.notes import RowNotes
from lit_llm.errors import RowError

Roles = Mapping[str, str]

TEXT_ONLY = "only the text is trained on, without the row's images, audio, video or files"


@dataclass
class RowContext(RowNotes):
    """Is given to each reader.

    Attributes:
        roles: Our name for each role, by its folded name in the rows.
        text_only: The source's setting.
        tools: Schemas that were found inside a message.
    """

    roles: Roles = field(default_factory=dict)
    text_only: bool = False
    tools: Cell = ABSENT

    def left_over(self, kind: str, fields: Mapping[str, Any]) -> None:
        """Reports the `fields` that a reader has not taken, unless they hold nothing."""
        if fields:
            self.unused(kind, (key for key, value in fields.items() if not is_empty(value)))

    def needs_media(self, where: str, *, was_refused: bool = False) -> None:
        problem = f"the row needs {where}, and only text is trained on; to train on its text alone, "
        problem += "give the source text_only: true"
        if self.text_only:
            self.add(TEXT_ONLY)
        elif was_refused:
            raise RowError(problem)
        else:
            self.refuse(problem)

    def require_finite(self, value: Any, what: str) -> None:
        if isinstance(value, float) and math.isinf(value):
            self.refuse(f"{what} holds an infinite number, where text is needed; save it as a string")
