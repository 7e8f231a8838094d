"""Lists of messages, in OpenAI's spelling or ShareGPT's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_llm.data.formats.cells import (
    Cell,
    as_json,
    as_structure,
    as_text,
    first_of,
    fold,
    fold_keys,
    glimpse,
    is_blank,
    quoted,
)
from lit_llm.data.formats.tools import read_calls
from lit_llm.data.records import Message
from lit_llm.errors import RowError

Roles = Mapping[str, str]

# "function_call" is ShareGPT's assistant turn whose text is a tool call.
ROLES: Roles = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_CALL_KEYS = ("tool_calls", "function_call")
_BODY_KEYS = frozenset(_CONTENT_KEYS + _REASONING_KEYS + _CALL_KEYS)
_KNOWN_KEYS = _BODY_KEYS | {*_ROLE_KEYS, "weight", "name", "tool_call_id"}

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file")
_WEIGHTS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Turn(NamedTuple):
    """A message, and whether its weight puts it in the loss mask. Only an assistant's weight has any effect."""

    message: Message
    is_target: bool = True

    @property
    def role(self) -> str:
        return self.message["role"]


def say(role: Any, text: str) -> Turn:
    return Turn({"role": role, "content": text})


def read_turns(cell: Cell, roles: Roles) -> list[Turn]:
    """The turns of a cell that must hold messages."""
    messages = as_structure(cell.value, f'"{cell.column}"')
    if messages is None:
        return []
    turns: list[Turn] = []
    for number, fields in enumerate(messages if isinstance(messages, list) else [messages], 1):
        try:
            _add_turn(turns, fields, roles)
        except RowError as error:
            raise RowError(f'{error} (message {number} of "{cell.column}")') from None
    return turns


def read_text_or_turns(cell: Cell, role: str, roles: Roles) -> list[Turn]:
    """The turns of a cell that holds either messages or the text of one `role` message."""
    messages = find_messages(cell.value, roles)
    if messages is None:
        return [say(role, cell.text)]
    return read_turns(Cell(cell.column, messages), roles) or [say(role, "")]


def find_messages(value: Any, roles: Roles) -> list[Any] | None:
    """The messages that `value` holds, or None if it is text. An answer that merely is JSON stays text."""
    if isinstance(value, list | dict):
        items = value if isinstance(value, list) else [value]
        has_roles = any(isinstance(item, dict) and first_of(fold_keys(item), _ROLE_KEYS) is not None for item in items)
        return items if has_roles or not items else None
    if not isinstance(value, str) or not value[:80].lstrip(" \t\r\n[").startswith("{"):
        return None
    try:
        decoded = as_structure(value, "")
    except RowError:
        return None
    if isinstance(decoded, list):
        return decoded if all(map(_is_message, decoded)) else None
    return [decoded] if _is_message(decoded) and role_of(decoded, roles) else None


def role_of(fields: Any, roles: Roles) -> str | None:
    """Our name for a message's role, or None if it has no known one."""
    role = first_of(fold_keys(fields), _ROLE_KEYS) if isinstance(fields, dict) else None
    return None if role is None else roles.get(fold(str(role)))


def _is_message(fields: Any) -> bool:
    keys = set(map(fold, fields)) if isinstance(fields, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(_BODY_KEYS))


def _add_turn(turns: list[Turn], raw: Any, roles: Roles) -> None:
    if not isinstance(raw, dict):
        raise RowError(f'{glimpse(raw)} is not a message; write it as {{"role": ..., "content": ...}}')
    fields = fold_keys(raw)
    role = _read_role(fields, roles)
    content = first_of(fields, _CONTENT_KEYS)
    if content is None and _BODY_KEYS.isdisjoint(map(fold, raw)) and not _KNOWN_KEYS.issuperset(fields):
        raise RowError(f'a message has the keys {quoted(raw)}; put its text under "content"')

    is_call = role == "function_call"
    text, thoughts = _read_content(None if is_call else content, role)
    turn = say("assistant" if is_call else role, text)
    if len(fields) > 2 or content is None:
        turn = _with_details(turn.message, fields)
    if thoughts:
        turn.message.setdefault("reasoning_content", thoughts)
    calls = read_calls(content, "a function call") if is_call else []
    if calls:
        turn.message["tool_calls"] = calls
        # ShareGPT spreads over several turns what the model writes in one: some words, then each call.
        has_only_calls = turn.message.keys() == {"role", "content", "tool_calls"}
        if has_only_calls and turns and turns[-1].role == "assistant" and turns[-1].is_target == turn.is_target:
            turns[-1].message.setdefault("tool_calls", []).extend(calls)
            return
    turns.append(turn)


def _read_role(fields: dict[str, Any], roles: Roles) -> str:
    name = as_text(first_of(fields, _ROLE_KEYS), "a role")
    if fold(name) in roles:
        return roles[fold(name)]
    if not name.strip():
        raise RowError(f'a message with the keys {quoted(fields)} has no role; give it a "role"')
    raise RowError(f'role "{name}" is unknown; map it with roles: {{{name.strip()}: assistant}}')


def _read_content(content: Any, role: str) -> tuple[str, str]:
    """A message's text, and the reasoning among its parts."""
    if not isinstance(content, list | dict):
        return as_text(content, "the content"), ""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not (parts and all(map(_is_part, parts))):
        return as_json(content, "a tool's result"), ""
    text = ""
    thoughts = ""
    for part in parts:
        fields = fold_keys(part) if isinstance(part, dict) else {"text": part}
        kind = fold(str(fields.get("type", "text" if "text" in fields else "")))
        if kind in _TEXT_PARTS:
            text += as_text(first_of(fields, _CONTENT_KEYS), "a text part")
        elif kind in _REASONING_KEYS:
            thoughts += as_text(first_of(fields, _REASONING_KEYS + _CONTENT_KEYS), "a reasoning part")
        elif kind:
            raise RowError(f'a content part has the type "{kind}", and only text can be trained on; remove the part')
        else:
            raise RowError(f"the content holds {glimpse(part)}, where text is needed; save it as a string")
    return text, thoughts


def _is_part(item: Any) -> bool:
    """Tells a content part from a tool's result that happens to be a list of objects."""
    fields = fold_keys(item) if isinstance(item, dict) else {}
    kind = fields.get("type")
    return (kind in _TEXT_PARTS and "text" in fields) or (kind in _MEDIA_PARTS and kind in fields)


def _with_details(message: Message, fields: dict[str, Any]) -> Turn:
    for key in _REASONING_KEYS:
        reasoning = as_text(fields.get(key), f'"{key}"')
        if reasoning:
            message.setdefault("reasoning_content", reasoning)
    for key in _CALL_KEYS:
        calls = read_calls(fields.get(key), f'"{key}"')
        if calls:
            if message["role"] != "assistant":
                raise RowError(f'a {message["role"]} message has "{key}"; move the calls to an assistant message')
            message.setdefault("tool_calls", calls)
    call_id = as_text(fields.get("tool_call_id"), '"tool_call_id"')
    if call_id:
        message["tool_call_id"] = call_id
    name = as_text(fields.get("name"), '"name"')
    if name:
        message["name"] = name
    return Turn(message, _is_target(fields.get("weight")))


def _is_target(weight: Any) -> bool:
    word = "1" if is_blank(weight) else str(weight).strip().casefold()
    if word not in _WEIGHTS:
        raise RowError(f"a weight of {glimpse(weight)} is not supported; use 1 to train on a turn, or 0 to mask it")
    return _WEIGHTS[word]
