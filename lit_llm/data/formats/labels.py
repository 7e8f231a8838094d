"""The label that says whether a row's answer is good or bad."""

from lit_llm.data.formats.cells import Cell, glimpse, is_blank
from lit_llm.errors import RowError

LABEL_COLUMNS = ("label", "kto_tag")

# Each word for good, with its opposite. -1 is neither, since `datasets` writes it for a row that has no label.
_OPPOSITES = {
    "true": "false",
    "1": "0",
    "1.0": "0.0",
    "yes": "no",
    "y": "n",
    "t": "f",
    "good": "bad",
    "desirable": "undesirable",
}
_REMEDY = "write true, 1, yes or good for a good answer, and false, 0, no or bad for a bad one"


def is_good(label: Cell) -> bool:
    if is_blank(label.value):
        raise RowError(f'the row has no label in "{label.column}"; {_REMEDY}')
    word = str(label.value).strip().casefold()
    if word not in _OPPOSITES and word not in _OPPOSITES.values():
        raise RowError(f'"{label.column}" holds {glimpse(label.value)}, which is not a label; {_REMEDY}')
    return word in _OPPOSITES
