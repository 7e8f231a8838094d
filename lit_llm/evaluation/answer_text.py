"""Reads an answer's text as a label, as JSON, or as tool calls."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lit_llm.data.inline_tags import CALL_TAG, END_THINK

_AROUND_A_LABEL = " .,;:!\"'`*"
_XML_CALL = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL)
_NAME_BEFORE_ARGUMENTS = re.compile(r"(?:\[TOOL_CALLS\]|to=functions\.)([\w.-]+)[^{]*$")


def final_answer(text: str) -> str:
    """Without any reasoning before it, and without the white space around it."""
    return text.rpartition(END_THINK)[2].strip()


def as_label(text: str) -> str:
    """`**Billing.**` is `billing`."""
    return " ".join(text.casefold().split()).strip(_AROUND_A_LABEL)


def json_in(text: str) -> dict | list | None:
    """The object or list, if `text` is just that."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, dict | list):
            return value
    return None


def calls_in(text: str) -> list[dict[str, Any]] | None:
    """Each call's name and arguments, as Hermes, Qwen, Llama, Mistral or gpt-oss write them. None if any is broken."""
    calls = [
        {"name": name, "arguments": {key: value.strip() for key, value in _XML_ARGUMENT.findall(body)}}
        for name, body in _XML_CALL.findall(text)
    ]
    calls = calls or list(_json_calls(text))
    return calls if calls and len(calls) >= text.count(CALL_TAG) else None


def _json_calls(text: str) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder()
    while "{" in text:
        start = text.index("{")
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return
        named = _NAME_BEFORE_ARGUMENTS.search(text[:start])
        arguments = value.get("arguments", value.get("parameters"))
        arguments = json_in(arguments) if isinstance(arguments, str) else arguments
        if isinstance(value.get("name"), str) and isinstance(arguments, dict):
            yield {"name": value["name"], "arguments": arguments}
        elif named:
            yield {"name": named[1], "arguments": value}
        text = text[end:]


def matching_fields(answer: Any, reference: Any) -> float:
    """The share of the reference's innermost values that `answer` has in the same place."""
    given = dict(_leaves(answer))
    return sum(given.get(path) == value for path, value in _leaves(reference)) / len(list(_leaves(reference)))


def _leaves(value: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, (value, isinstance(value, bool))  # to Python, true equals 1
