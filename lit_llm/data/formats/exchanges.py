"""Items of a chat that have no role: a question with its answer, or an item of OpenAI's Responses API."""

from typing import Any

from lit_llm.data.formats.cells import fold_keys, glimpse, quoted, take
from lit_llm.data.formats.context import RowContext
from lit_llm.errors import RowError

ROLE_KEYS = ("role", "from", "speaker")
_QUESTION_KEYS = ("human", "user", "input", "query", "question", "prompt", "instruction")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "response", "answer", "completion")


def messages_in(item: Any, row: RowContext) -> list[dict[str, Any]]:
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
    if fields.keys().isdisjoint(_QUESTION_KEYS + _ANSWER_KEYS):
        raise RowError(f'a message with the keys {quoted(fields)} has no role; give it a "role"')
    return _exchange(fields)


def _exchange(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A question with its answer, as Firefly, ms-swift and xtuner write them. Other keys belong to the answer."""
    system = fields.pop("system", None)
    question = take(fields, _QUESTION_KEYS)
    answer = take(fields, _ANSWER_KEYS)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": "" if question is None else question})
    if answer is not None:
        messages.append({"role": "assistant", "content": answer})
    messages[-1] = fields | messages[-1]
    return messages
