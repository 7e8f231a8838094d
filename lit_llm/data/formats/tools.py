"""Tool schemas and tool calls, which give the same objects whether or not they were saved as JSON strings."""

from typing import Any

from lit_llm.data.formats.cells import Cell, as_json, as_structure, as_text, first_of, fold_keys, glimpse
from lit_llm.errors import RowError

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def read_schemas(tools: Cell) -> list[dict[str, Any]] | None:
    """The tools on offer, exactly as written, since templates print them key by key."""
    if tools.value is None:
        return None
    what = f'"{tools.column}"'
    schemas = _objects(tools.value, what)
    as_json(schemas, what)  # fails here, with the row's line, where the template or tokenizer would fail later
    return schemas or None


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """One call or several, nested as OpenAI's `tool_calls` or flat as ShareGPT's, in the shape that templates read."""
    return [_read_call(fold_keys(call), what) for call in _objects(value, what)]


def _read_call(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = fold_keys(call["function"]) if isinstance(call.get("function"), dict) else call
    name = as_text(function.get("name"), what)
    if not name:
        raise RowError(f'{what} names no function; write a call as {{"name": ..., "arguments": {{...}}}}')
    what = f'"arguments" of the call to {name}'
    arguments = as_structure(first_of(function, _ARGUMENT_KEYS), what)
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, dict):
        raise RowError(f"{what} holds {glimpse(arguments)}; write the arguments as an object of names and values")
    as_json(arguments, what)
    identity = {"id": as_text(call["id"], "a call's id")} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = as_structure(value, what)
    if value is None:
        return []
    objects = [as_structure(item, what) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise RowError(f"{what} holds {glimpse(value)}; write it as a JSON object or a list of them")
    return objects
