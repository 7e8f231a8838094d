"""What a template silently leaves out, found by rendering a conversation with markers in place of its texts."""

from collections.abc import Mapping
from typing import Any

from lit_llm.data.chat.probes import marker
from lit_llm.data.chat.rendering import Messages, Renderer, Tools

TOOLS_IGNORED = "the template ignores tools"
_PART_IGNORED = {
    "content": "the template ignores an answer's text beside its tool calls",
    "reasoning_content": "the template ignores reasoning",
    "tool_calls": "the template ignores tool calls",
}
_MAX_SHAPES = 4096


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
        """Notes on the tools and roles that a prompt lacks."""
        if not tools and all(message["role"] in ("user", "assistant") for message in messages):
            return []
        text = self._marked(messages, tools, prompt=True)
        if not text:
            return []
        notes = [
            f"the template ignores the role {message['role']}"
            for index, message in enumerate(messages)
            if message["role"] != "assistant" and "content" in parts(message) and marker(f"content{index}") not in text
        ]
        if tools and text == self._marked(messages, None, prompt=True):
            notes.append(TOOLS_IGNORED)
        return notes

    def of_answer(self, messages: Messages, tools: Tools) -> tuple[list[str], bool]:
        """Notes on what the last message loses, and whether anything is left of it."""
        answer = messages[-1]
        index = len(messages) - 1
        said = parts(answer)
        text = "" if said == ["content"] else self._marked(messages, tools, prompt=False)
        if not text:
            return [], True
        labels = {key: [f"{key}{index}"] for key in said}
        if "tool_calls" in said:
            labels["tool_calls"] = [f"call{index}x{number}" for number in range(len(answer["tool_calls"]))]
        shown = {key: [marker(label) in text for label in labels[key]] for key in said}
        return [_PART_IGNORED[key] for key in said if not all(shown[key])], any(map(any, shown.values()))

    def _marked(self, messages: Messages, tools: Tools, prompt: bool) -> str:
        turns = [(message["role"], *parts(message), len(message.get("tool_calls", ()))) for message in messages]
        shape = (prompt, bool(tools), *turns)
        if shape in self._by_shape:
            return self._by_shape[shape]
        marked = [_with_markers(message, index) for index, message in enumerate(messages)]
        text = self._render.attempt(marked, tools, prompt=prompt)
        # A refusal may be due to this row alone, and long shapes seldom come twice.
        if text and len(messages) <= 16 and len(self._by_shape) < _MAX_SHAPES:
            self._by_shape[shape] = text
        return text


def _with_markers(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    marked = {**message, **{key: marker(f"{key}{index}") for key in parts(message)}}
    if message.get("tool_calls"):
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": marker(f"call{index}x{number}")}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked
