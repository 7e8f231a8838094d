"""Items of a chat that have no role: a question with its answer, or an item of OpenAI's Responses API."""

from typing import Any

from lit_llm.data.formats.cells import fold_keys, glimpse, quoted, take
from lit_llm.data.formats.context import RowContext
from lit_llm.errors import RowError

ROLE_KEYS = ("role", "from", "speaker")
_QUESTION_KEYS = ("human", "user", "input", "query", "question", "prompt", "instruction")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "response", "answer", "completion")
_RESULT_KEYS = frozenset({"functionresponse", "function_response"})


def messages_in(item: Any, row: RowContext, *, follows_question: bool) -> list[dict[str, Any]]:
    """The messages that one item of a chat stands for, each with a role."""
    if isinstance(item, list) and len(item) == 2:
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict):
        raise RowError(f'{glimpse(item)} is not a message; write it as {{"role": ..., "content": ...}}')
    if item.get("role") or item.get("from"):
        return [item]
    fields = fold_keys(item)
    if not fields.keys().isdisjoint(ROLE_KEYS):
        return [item]
    row.read_new_shape()
    if "author" in fields:  # Vertex's older chats
        return [{"role": fields.pop("author"), **fields}]
    if fields.get("type") == "function_call":
        return [{"role": "function_call", "content": fields}]
    if fields.get("type") == "function_call_output":
        return [{"role": fields.pop("type"), "content": fields.pop("output", ""), **fields}]
    if _holds_only_results(fields.get("parts")):  # Vertex
        return [{"role": "tool", **fields}]
    if fields.keys().isdisjoint(("system", *_QUESTION_KEYS, *_ANSWER_KEYS)):
        raise RowError(f'a message with the keys {quoted(fields)} has no role; give it a "role"')
    return _exchange(fields, follows_question)


def _holds_only_results(parts: Any) -> bool:
    if not (parts and isinstance(parts, list)):
        return False
    return all(isinstance(part, dict) and not _RESULT_KEYS.isdisjoint(fold_keys(part)) for part in parts)


def _exchange(fields: dict[str, Any], follows_question: bool) -> list[dict[str, Any]]:
    """A question with its answer, as Firefly, ms-swift and xtuner write them, or one of the two alone.

    Other keys belong to the last message.
    """
    texts = {
        "system": fields.pop("system", None) or None,
        "user": take(fields, _QUESTION_KEYS),
        "assistant": take(fields, _ANSWER_KEYS),
    }
    if texts["user"] is None and texts["assistant"] is not None and not follows_question:
        texts["user"] = ""
    messages = [{"role": role, "content": text} for role, text in texts.items() if text is not None]
    if not messages:
        raise RowError('an exchange has no text; give it a "user" and an "assistant"')
    messages[-1] = fields | messages[-1]
    return messages
