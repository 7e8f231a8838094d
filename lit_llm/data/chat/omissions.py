"""What a template silently leaves out, found by rendering a conversation with markers in place of its texts."""

from collections.abc import Mapping
from typing import Any

from lit_llm.data.chat.probes import marker
from lit_llm.data.chat.rendering import Messages, Renderer, Tools

TOOLS = "tools"
REASONING = "reasoning"
CALLS = "tool calls"
SECOND_CALLS = "all of a turn's tool calls but one"
WORDS = "an answer's text beside its tool calls or reasoning"
_MAX_SHAPES = 4096
_MAX_MESSAGES = 16


def parts(message: Mapping[str, Any]) -> list[str]:
    """The fields in which a message says something."""
    said = [key for key in ("content", "reasoning_content") if (message.get(key) or "").strip()]
    return [*said, "tool_calls"] if message.get("tool_calls") else said


class Omissions:
    """What is omitted depends on a conversation's roles and fields, not on its words, so each shape is tried once."""

    def __init__(self, render: Renderer) -> None:
        self._render = render
        self._by_shape: dict[tuple, str] = {}

    def of_context(self, messages: Messages, tools: Tools) -> list[str]:
        """What a prompt lacks, apart from old reasoning and the like: its tools, a role, or calls that it answers."""
        if not tools and all(one["role"] in ("user", "assistant") and "tool_calls" not in one for one in messages):
            return []
        text = self._marked(messages, tools, prompt=True)
        if not text:
            return []
        lost = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                lost += _lost_calls(message, index, text)
            elif "content" in parts(message) and marker(f"content{index}") not in text:
                lost.append(f"the role {message['role']}")
        if tools and text == self._marked(messages, None, prompt=True):
            lost.append(TOOLS)
        return lost

    def of_answer(self, messages: Messages, tools: Tools) -> tuple[list[str], bool]:
        """What the last message loses, and whether anything is left of it."""
        answer = messages[-1]
        said = parts(answer)
        if said == ["content"]:
            return [], True
        if len(messages) > _MAX_MESSAGES:
            messages = _last_exchange(messages)
        index = len(messages) - 1
        text = self._marked(messages, tools, prompt=False)
        if not text:
            return [], True
        names = {"content": WORDS, "reasoning_content": REASONING}
        lost = [name for key, name in names.items() if key in said and marker(f"{key}{index}") not in text]
        lost += _lost_calls(answer, index, text)
        return lost, len(lost) < len(said) or SECOND_CALLS in lost

    def _marked(self, messages: Messages, tools: Tools, prompt: bool) -> str:
        turns = [(message["role"], *parts(message), len(message.get("tool_calls", ()))) for message in messages]
        shape = (prompt, bool(tools), *turns)
        if shape in self._by_shape:
            return self._by_shape[shape]
        marked = [_with_markers(message, index) for index, message in enumerate(messages)]
        text = self._render.attempt(marked, tools, prompt=prompt)
        # A refusal may be due to this row alone, and long shapes seldom come twice.
        if text and len(messages) <= _MAX_MESSAGES and len(self._by_shape) < _MAX_SHAPES:
            self._by_shape[shape] = text
        return text


def _last_exchange(messages: Messages) -> Messages:
    """What is before the first question, and all from the last question on."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
    return [*messages[: questions[0]], *messages[questions[-1] :]]


def _lost_calls(answer: Mapping[str, Any], index: int, text: str) -> list[str]:
    shown = [marker(f"call{index}x{number}") in text for number in range(len(answer.get("tool_calls", ())))]
    if all(shown):
        return []
    return [SECOND_CALLS if any(shown) else CALLS]


def _with_markers(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    marked = {**message, **{key: marker(f"{key}{index}") for key in parts(message)}}
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": marker(f"call{index}x{number}")}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked
