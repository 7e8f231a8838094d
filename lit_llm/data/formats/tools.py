"""Tool schemas and tool calls in their several shapes, brought into the one that servers pass to a chat template."""

import ast
import json
import re
from typing import Any

from lit_llm.data.formats.cells import Cell, as_json, as_structure, as_text, fold, fold_keys, glimpse, take
from lit_llm.data.formats.context import RowContext
from lit_llm.data.notes import Correction
from lit_llm.errors import RowError

CALL_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "tooluseid")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_LISTS = ("tools", "functiondeclarations", "function_declarations")  # Bedrock's and Vertex's
_PARAMETER_KEYS = ("input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
_JSON_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN")
_PYTHON_CALL = re.compile(r"\s*\[?\s*[\w.]+\(")


def read_schemas(tools: Cell, row: RowContext) -> list[dict[str, Any]] | None:
    """The tools on offer, as `{"type": "function", "function": ...}`. Keys keep their order, which templates print."""
    if tools.value is None:
        return None
    what = f'"{tools.column}"'
    written = _objects(tools.value, what)
    as_json(written, what)  # fails here, with the row's line, where the template or tokenizer would fail later
    if row.legacy:
        return written or None
    schemas = [schema for entry in written for schema in _schemas_in(entry, what, row)]
    if schemas != written:
        row.corrects(Correction.TOOL_SCHEMAS)
    return schemas or None


def _schemas_in(entry: dict[str, Any], what: str, row: RowContext) -> list[dict[str, Any]]:
    fields = fold_keys(entry)
    nested = take(fields, (*_SCHEMA_LISTS, "toolspec"))
    if nested is not None:
        row.left_over(f"{what} key", fields)
        return [schema for item in _objects(nested, what) for schema in _schemas_in(item, what, row)]
    if "function" in entry:
        (function,) = _objects([entry["function"]], what)
        return [({} if "type" in entry else {"type": "function"}) | entry | {"function": _function(function)}]
    if "name" in entry and entry.get("type", "function") == "function":
        function = {key: value for key, value in entry.items() if key != "type"}
        return [{"type": "function", "function": _function(function)}]
    if "type" in entry:  # a tool that is built into the model
        return [entry]
    row.left_over(f"{what} key", fields)
    return []


def _function(written: dict[str, Any]) -> dict[str, Any]:
    function = {"parameters" if fold(key) in _PARAMETER_KEYS else key: value for key, value in written.items()}
    if function.get("parameters"):
        function["parameters"] = _json_schema(as_structure(function["parameters"], '"parameters"'))
    return function


def _json_schema(parameters: Any) -> Any:
    if not isinstance(parameters, dict):
        return parameters
    if list(parameters) == ["json"] and _is_object_schema(parameters["json"]):  # Bedrock
        return parameters["json"]
    if parameters.get("type") == "OBJECT":  # Vertex
        return _with_lower_case_types(parameters)
    if "properties" not in parameters and all(isinstance(one, dict) for one in parameters.values()):  # xLAM
        return {"type": "object", "properties": parameters}
    return parameters


def _is_object_schema(schema: Any) -> bool:
    return isinstance(schema, dict) and (schema.get("type") == "object" or "properties" in schema)


def _with_lower_case_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_lower_case_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _JSON_TYPES else _with_lower_case_types(value)
        for key, value in schema.items()
    }


def read_calls(value: Any, what: str, row: RowContext) -> list[dict[str, Any]]:
    """One call or several: nested as OpenAI's `tool_calls`, flat as ShareGPT's, or written as Python."""
    if isinstance(value, str) and _PYTHON_CALL.match(value):
        row.read_new_shape()
        value = _python_calls(value, what)
    return [_read_call(fold_keys(call), what, row) for call in _objects(value, what)]


def _read_call(call: dict[str, Any], what: str, row: RowContext) -> dict[str, Any]:
    call.pop("type", None)
    function = fold_keys(call.pop("function")) if isinstance(call.get("function"), dict) else call
    name = as_text(function.pop("name", None), what)
    if not name:
        raise RowError(f'{what} names no function; write a call as {{"name": ..., "arguments": {{...}}}}')
    what = f'"arguments" of the call to {name}'
    arguments = as_structure(take(function, _ARGUMENT_KEYS), what)
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, dict):
        raise RowError(f"{what} holds {glimpse(arguments)}; write the arguments as an object of names and values")
    as_json(arguments, what)
    has_other_id = not call.keys().isdisjoint(CALL_ID_KEYS) and row.corrects(Correction.NEW_KEYS)
    call_id = take(call, CALL_ID_KEYS if has_other_id else ["id"])
    row.left_over("key of a tool call", call | function)
    identity = {} if call_id is None else {"id": as_text(call_id, "a call's id")}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _python_calls(text: str, what: str) -> str:
    """The JSON of calls such as `f(a=1)`, one a line or in a list. The text is parsed, and never run."""
    try:
        lines = [line.value for line in ast.parse(text.strip()).body]  # type: ignore[attr-defined]
        calls = [call for line in lines for call in (line.elts if isinstance(line, ast.List) else [line])]
        return json.dumps(list(map(_python_call, calls)))
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        raise RowError(f"{what} holds {glimpse(text)}; write calls as JSON, or as in f(name='value')") from None


def _python_call(call: Any) -> dict[str, Any]:
    if call.args or any(keyword.arg is None for keyword in call.keywords):
        raise ValueError("an argument has no name")
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return {"name": ast.unparse(call.func), "arguments": arguments}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = as_structure(value, what)
    if value is None:
        return []
    objects = [as_structure(item, what) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise RowError(f"{what} holds {glimpse(value)}; write it as a JSON object or a list of them")
    return objects
