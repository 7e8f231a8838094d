"""Single values as people save them: names in any case, numbers for text, JSON inside strings."""

import ast
import datetime
import json
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from lit_llm.errors import RowError
from lit_llm.terminal import listing

_TRUE = frozenset({"true", "1", "1.0", "yes"})
_FALSE = frozenset({"false", "0", "0.0", "no", ""})


class Cell(NamedTuple):
    """A value, with the name of its column for error messages."""

    column: str
    value: Any

    @property
    def text(self) -> str:
        return as_text(self.value, f'"{self.column}"')


ABSENT = Cell("", None)
Cells = Mapping[str, Cell]  # a row's optional cells, by the format's names for them


@lru_cache(maxsize=4096, typed=True)
def fold(name: object) -> str:
    """The spelling by which columns, keys and roles are compared: ` Tool Calls` is `tool_calls`."""
    return "_".join(str(name).replace("-", " ").casefold().split())


def fold_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are not null, by folded name. Tables fill the keys that a value lacks with nulls."""
    return {fold(key): value for key, value in fields.items() if value is not None}


def first_of(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """The value of the first of `keys` that is present, or None."""
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def take(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    """Like `first_of`, but removes the key, so that what remains in `fields` is what was not used."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def quoted(names: Iterable[object], limit: int = 20) -> str:
    return listing((f'"{name}"' for name in names), limit) or "none"


def glimpse(value: Any) -> str:
    """Enough of a value to recognise it in a message, however large it is."""
    return reprlib.repr(value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value  # pandas writes NaN for an empty cell


def is_empty(value: Any) -> bool:
    """Blank, or a list or object of nothing, also as a table spells it."""
    if isinstance(value, list | dict):
        return not value
    return is_blank(value) or (isinstance(value, str) and value.strip() in ("[]", "{}"))


def as_truth(value: Any) -> bool | None:
    """True or false, as JSON or a spreadsheet writes them. None for anything else, 0 and 1 included."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().casefold())
    return value if isinstance(value, bool) else None


def as_text(value: Any, what: str) -> str:
    """Text exactly as it is, a null as no text, and other single values as they are written in JSON."""
    if isinstance(value, str):
        if not value.isascii():
            _require_unicode(value, what)
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    raise RowError(f"{what} holds {glimpse(value)}, where text is needed; save it as a string")


def as_json(value: Any, what: str) -> str:
    """The JSON text of a structure, as chat templates write it."""
    try:
        return as_text(json.dumps(value, ensure_ascii=False), what)
    except (TypeError, RecursionError) as error:
        raise RowError(f"{what} cannot be written as JSON ({error}); save it as a JSON string") from None


def as_structure(value: Any, what: str) -> Any:
    """A list or object, which a table may hold as a string. A blank is None."""
    if is_blank(value):
        return None
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        problem = error
    try:
        # pandas saves lists and dicts to CSV in Python's notation.
        if value.lstrip().startswith(("[", "{")):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise RowError(f"{what} is not valid JSON ({problem}); fix {glimpse(value)}")


def as_list(value: Any, what: str) -> list[Any]:
    """The items of a list, of which a lone object is the only one. `datasets` may store objects as parallel lists."""
    value = as_structure(value, what)
    if value is None or isinstance(value, list):
        return value or []
    columns = list(value.values()) if isinstance(value, dict) else []
    if len(columns) > 1 and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    return [value]


def as_fields(value: Any, what: str) -> dict[str, Any]:
    """An object's fields that are not null, by folded name."""
    if not isinstance(value, dict):
        raise RowError(f"{what} holds {glimpse(value)}, where an object is needed")
    return fold_keys(value)


def has_column(fields: Mapping[str, Any], column: str) -> bool:
    """Whether the row has this column, whatever its case and spaces."""
    return column in fields or fold(column) in map(fold, fields)


def is_true(fields: Mapping[str, Any], column: str, setting: str) -> bool:
    """Whether the column that `setting` names is true in this row. An empty or absent one is false."""
    value = fields[column] if column in fields else fold_keys(fields).get(fold(column))
    word = "" if is_blank(value) else str(value).strip().casefold()
    if word not in _TRUE and word not in _FALSE:
        raise RowError(f'"{column}" holds {glimpse(value)}; {setting} needs true, 1 or yes, or false, 0, no or nothing')
    return word in _TRUE


def _require_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"{what} holds a lone surrogate, \\u{ord(text[error.start]):04x}, at character {error.start + 1}: "
            "half of an emoji or the like, which no tokenizer can read; remove it or restore its other half"
        ) from None
