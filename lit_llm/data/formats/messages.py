"""Lists of messages: OpenAI's, ShareGPT's, and those of the hosted services."""

from itertools import cycle
from typing import Any, NamedTuple

from lit_llm.data.formats.cells import (
    Cell,
    as_list,
    as_structure,
    as_text,
    first_of,
    fold,
    fold_keys,
    is_empty,
    quoted,
    take,
)
from lit_llm.data.formats.content import REASONING_KEYS, TEXT_KEYS, Content, read_content, take_id_and_name
from lit_llm.data.formats.context import Roles, RowContext
from lit_llm.data.formats.exchanges import ROLE_KEYS, messages_in
from lit_llm.data.formats.marks import MARKS, Piece, joined, masked_spans, take_details, take_mark
from lit_llm.data.formats.tools import read_calls
from lit_llm.data.inline_tags import CALL_TAG, split_blocks, split_reasoning
from lit_llm.data.notes import Correction
from lit_llm.data.records import MaskedSpan, Message
from lit_llm.errors import RowError

# "function_call" is ShareGPT's assistant turn whose text is a tool call.
ROLES: Roles = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
LATER_ROLES: Roles = {  # which the first release refused
    **dict.fromkeys(("prompter", "added_user"), "user"),
    **dict.fromkeys(("chatgpt", "bing", "bard", "chatbot", "ai", "pretrain", "added_assistant"), "assistant"),
    **dict.fromkeys(("environment", "function_response", "tool_result", "function_call_output"), "tool"),
}

MARKED_QUESTION = "a loss mark asks to learn a turn that is not the assistant's, which only score: all does"
BARE_TEXTS = "a list of texts is read as the user and the assistant in turn"

_CALL_KEYS = ("tool_calls", "function_call")
_BODY_KEYS = frozenset(TEXT_KEYS + REASONING_KEYS + _CALL_KEYS)
_KNOWN_KEYS = _BODY_KEYS | {*ROLE_KEYS, *MARKS, "name", "tool_call_id", "function_calls", "tools", "functions"}
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")


class Turn(NamedTuple):
    """A message, and what its marks leave in the loss mask. Only an assistant's marks have any effect."""

    message: Message
    is_target: bool = True
    masked: tuple[MaskedSpan, ...] = ()

    @property
    def role(self) -> str:
        return self.message["role"]


def say(role: Any, text: str) -> Turn:
    return Turn({"role": role, "content": text})


def read_turns(cell: Cell, row: RowContext) -> list[Turn]:
    """The turns of a cell that must hold messages."""
    items = as_list(cell.value, f'"{cell.column}"')
    if len(items) > 1 and all(isinstance(item, str) for item in items):
        row.read_new_shape()
        if not all(find_messages(item, row.roles) for item in items):
            row.add(BARE_TEXTS)
            return [say(role, as_text(text, "a message")) for role, text in zip(cycle(("user", "assistant")), items)]
        items = [as_structure(item, "a message") for item in items]
    turns: list[Turn] = []
    for number, item in enumerate(items, 1):
        follows_question = bool(turns) and turns[-1].role == "user"
        try:
            for message in messages_in(item, row, follows_question=follows_question):
                _add_turn(turns, message, row)
        except RowError as error:
            raise RowError(f'{error} (message {number} of "{cell.column}")') from None
    return turns


def read_text_or_turns(cell: Cell, role: str, row: RowContext) -> list[Turn]:
    """The turns of a cell that holds either messages or the text of one `role` message."""
    messages = find_messages(cell.value, row.roles)
    if messages is None:
        return [say(role, cell.text)]
    return read_turns(Cell(cell.column, messages), row) or [say(role, "")]


def find_messages(value: Any, roles: Roles) -> list[Any] | None:
    """The messages that `value` holds, or None if it is text. An answer that merely is JSON stays text."""
    if isinstance(value, list | dict):
        items = value if isinstance(value, list) else [value]
        has_roles = any(isinstance(item, dict) and first_of(fold_keys(item), ROLE_KEYS) is not None for item in items)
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
    role = first_of(fold_keys(fields), ROLE_KEYS) if isinstance(fields, dict) else None
    return None if role is None else roles.get(fold(str(role)))


def _is_message(fields: Any) -> bool:
    keys = set(map(fold, fields)) if isinstance(fields, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(_BODY_KEYS))


def _add_turn(turns: list[Turn], raw: dict[str, Any], row: RowContext) -> None:
    fields = fold_keys(raw)
    role = _read_role(take(fields, ROLE_KEYS), raw, row)
    body = take(fields, TEXT_KEYS)
    if isinstance(body, str) and not fields and role != "function_call":
        turns.append(say(role, as_text(body, "the content")))
        return
    if body is None and _BODY_KEYS.isdisjoint(map(fold, raw)) and not _KNOWN_KEYS.issuperset(fields):
        hint = "; these are preference pairs, for DPOModule" if "candidates" in fields else ""
        raise RowError(f'a message has the keys {quoted(raw)}; put its text under "content"{hint}')

    is_call = role == "function_call"
    content = _read_call_turn(body, row) if is_call else read_content(body, role, row)
    turn = _turn("assistant" if is_call else role, content, fields, row)
    row.left_over("message key", fields)
    turns += map(Turn, content.results)
    if content.results and turn.message.keys() == {"role", "content"} and not turn.message["content"].strip():
        return
    # ShareGPT spreads over several turns what the model writes in one: some words, then each call.
    has_only_calls = is_call and turn.message.keys() == {"role", "content", "tool_calls"}
    follows_answer = bool(turns) and turns[-1].role == "assistant" and turns[-1].is_target == turn.is_target
    if has_only_calls and follows_answer and not turn.message["content"]:
        turns[-1].message.setdefault("tool_calls", []).extend(content.calls)
    else:
        turns.append(turn)


def _read_role(value: Any, raw: dict[str, Any], row: RowContext) -> str:
    name = as_text(value, "a role")
    if fold(name) in row.roles:
        return row.roles[fold(name)]
    if fold(name) in LATER_ROLES:
        row.read_new_shape()
        return LATER_ROLES[fold(name)]
    if not name.strip():
        raise RowError(f'a message with the keys {quoted(raw)} has no role; give it a "role"')
    raise RowError(f'role "{name}" is unknown; map it with roles: {{{name.strip()}: assistant}}')


def _read_call_turn(body: Any, row: RowContext) -> Content:
    """LLaMA-Factory lets the calls of such a turn follow a think block, and stand between tags."""
    content = Content()
    if isinstance(body, str) and not body.lstrip().startswith(("{", "[")) and "<" in body:
        row.read_new_shape()
        reasoning, body = split_reasoning(body) or ("", body)
        words, body = split_blocks(body, CALL_TAG) or ("", body)
        content = Content([Piece(words)], [Piece(reasoning)])
    content.calls = read_calls(body, "a function call", row)
    return content


def _turn(role: Any, content: Content, fields: dict[str, Any], row: RowContext) -> Turn:
    """Completes `content` with the message's other `fields`, and takes from them what it uses."""
    message: Message = {"role": role, "content": joined(content.text)}
    for key in REASONING_KEYS:
        if not is_empty(fields.get(key)):
            content.reasoning = [Piece(as_text(fields.pop(key), f'"{key}"'))]
            break
    if joined(content.reasoning):
        message["reasoning_content"] = joined(content.reasoning)
    calls = content.calls or _take_calls(fields, row)
    if calls:
        if role != "assistant":
            raise RowError(f"a {role} message has tool calls; move the calls to an assistant message")
        message["tool_calls"] = calls
    take_id_and_name(message, fields)
    for key in ("tools", "functions"):
        if not is_empty(fields.get(key)) and row.tools.value is None and row.corrects(Correction.NEW_KEYS):
            row.tools = Cell(key, fields.pop(key))
    for key in _MEDIA_KEYS:
        if not is_empty(fields.pop(key, None)):
            row.needs_media(f'the media in a message\'s "{key}"')
    return _marked(message, content, fields, row)


def _take_calls(fields: dict[str, Any], row: RowContext) -> list[dict[str, Any]]:
    for key in (*_CALL_KEYS, "function_calls"):
        if not is_empty(fields.get(key)) and (key in _CALL_KEYS or row.corrects(Correction.NEW_KEYS)):
            return read_calls(fields.pop(key), f'"{key}"', row)
    return []


def _marked(message: Message, content: Content, fields: dict[str, Any], row: RowContext) -> Turn:
    mark = take_mark(fields, row)
    is_target = mark is not False
    if message["role"] != "assistant":
        if mark:
            row.add(MARKED_QUESTION)
        return Turn(message, is_target)
    text = take_details(fields, content.text, row)
    pieces = [piece for piece in text + content.reasoning if piece.text]
    if all(piece.is_target is None for piece in pieces):
        return Turn(message, is_target)
    masked = masked_spans(text, is_target) + masked_spans(content.reasoning, is_target)
    has_target = len(masked) < len(pieces) or (is_target and "tool_calls" in message)
    return Turn(message, has_target, tuple(masked))
