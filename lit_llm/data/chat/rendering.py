"""Messages to text, exactly as `apply_chat_template` writes it, but on a fixed date."""

import datetime
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from lit_llm.compat.chat_templates import compiled, mark_spelled_control_tokens
from lit_llm.data.chat import probes
from lit_llm.errors import RowError

Messages = Sequence[Mapping[str, Any]]
Tools = list[dict[str, Any]] | None


class Dialect(NamedTuple):
    """The shape of messages that a template reads."""

    parts: bool = False  # content is a list of parts, as for vision models
    string_arguments: bool = False  # a tool call's arguments are JSON text
    needs_system: bool = False


class Renderer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, text: str, date: datetime.date, variables: Mapping[str, Any]
    ) -> None:
        self.tokenizer = tokenizer
        self.text = text
        self._variables = {
            **tokenizer.special_tokens_map,
            "documents": None,
            "strftime_now": date.strftime,
            **variables,
        }

    def __call__(self, messages: Messages, tools: Tools = None, *, prompt: bool = False) -> str:
        """The conversation as text, followed by the generation prompt if `prompt` is set."""
        return self._render(messages, tools, prompt, self.dialect)

    def attempt(self, messages: Messages, tools: Tools = None, *, prompt: bool = False) -> str:
        """The text, or an empty string if the template refuses the conversation."""
        with suppress(RowError):
            return self(messages, tools, prompt=prompt)
        return ""

    def probe(self, messages: Messages, tools: Tools = None, *, prompt: bool = False) -> str:
        """Like `attempt`, for made-up messages. Adds a system message if the template requires one."""
        return self.attempt([probes.SYSTEM, *messages] if self.dialect.needs_system else messages, tools, prompt=prompt)

    @cached_property
    def dialect(self) -> Dialect:
        for needs_system, parts in product((False, True), repeat=2):
            dialect = Dialect(parts=parts, needs_system=needs_system)
            opening = [probes.SYSTEM, probes.QUESTION] if needs_system else [probes.QUESTION]
            if self._shows(probes.ANSWER["content"], [*opening, probes.ANSWER], dialect):
                as_text = dialect._replace(string_arguments=True)
                call = [*opening, probes.CALL]
                if not self._shows(probes.ARGUMENT, call, dialect) and self._shows(probes.ARGUMENT, call, as_text):
                    return as_text
                return dialect
        return Dialect()

    def _shows(self, marker: str, messages: Messages, dialect: Dialect) -> bool:
        with suppress(RowError):
            return marker in self._render(messages, None, False, dialect)
        return False

    def _render(self, messages: Messages, tools: Tools, prompt: bool, dialect: Dialect) -> str:
        chat = [_translated(message, dialect) for message in messages]
        if self.tokenizer.sanitize_control_tokens:
            chat, tools = mark_spelled_control_tokens(self.tokenizer, self.text, chat, tools)
        try:
            return compiled(self.text).render(self._variables, messages=chat, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise RowError(
                f"the chat template refuses this conversation ({error}); change the row, or set another chat_template"
            ) from error


def _translated(message: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    fields = {key: value for key, value in message.items() if value is not None}
    if "reasoning_content" in fields:
        fields.setdefault("thinking", fields["reasoning_content"])
    if dialect.parts and isinstance(fields.get("content"), str):
        fields["content"] = [{"type": "text", "text": fields["content"]}]
    if dialect.string_arguments and "tool_calls" in fields:
        fields["tool_calls"] = [_with_string_arguments(call) for call in fields["tool_calls"]]
    return fields


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}
