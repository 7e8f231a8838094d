"""Where an answer lies in a template's text: after what the generation prompt supplies, up to the end of the turn."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from lit_llm.data.chat.endings import Ending, answer_ending, call_ending
from lit_llm.data.chat.probes import ANSWER, QUESTION, marker
from lit_llm.data.chat.rendering import Messages, Renderer, Tools
from lit_llm.data.token_ids import shared_length
from lit_llm.errors import RowError

_END_OF_CONTEXT = marker("context")


class Answer(NamedTuple):
    """An answer, `text[start:end]`, in the context that the model has when it writes it.

    `rest_of_prompt` is the end of the generation prompt, where the template does not write that before the answer.
    """

    text: str
    start: int
    end: int
    notes: tuple[str, ...]
    rest_of_prompt: str = ""


class AnswerFinder:
    def __init__(self, render: Renderer) -> None:
        self._render = render

    @cached_property
    def ending(self) -> Ending:
        return answer_ending(self._render)

    @cached_property
    def call_ending(self) -> Ending:
        return call_ending(self._render, self.ending)

    def ending_of(self, answer: Mapping[str, Any]) -> Ending:
        return self.call_ending if answer.get("tool_calls") else self.ending

    def last(self, messages: Messages, tools: Tools) -> Answer:
        """The turn of the last message, which is the assistant's."""
        ending = self.ending_of(messages[-1])
        prompt = self._render(messages[:-1], tools, prompt=True)
        text = self._render(messages, tools)
        if text.startswith(prompt):
            start = len(prompt)
        else:
            start = len(prompt.removesuffix(self._prompt_only))
            if not text.startswith(prompt[:start]):
                text, start = self._spliced(messages, tools, prompt, text)
        turn = text.removesuffix(ending.trailer) + ending.missing
        return Answer(turn if ending.missing else text, start, len(turn), ending.notes, prompt[start:])

    @cached_property
    def _prompt_only(self) -> str:
        """The end of the generation prompt that a plain answer does not begin with."""
        prompt = self._render.probe([QUESTION], prompt=True).rpartition(QUESTION["content"])[2]
        text = self._render.probe([QUESTION, ANSWER]).rpartition(QUESTION["content"])[2]
        return prompt[_agreement(prompt, text) :]

    def _spliced(self, messages: Messages, tools: Tools, prompt: str, text: str) -> tuple[str, int]:
        """The prompt followed by the answer from `text`, and the index at which the answer begins.

        Some templates write the context differently once it is answered: Mistral's lose the system message. A marker
        at the end of the context lines the two texts up.
        """
        context = [
            {**message, "content": message["content"] + _END_OF_CONTEXT} if message["content"] else message
            for message in messages[:-1]
        ]
        _, mark_in_prompt, header = self._render(context, tools, prompt=True).rpartition(_END_OF_CONTEXT)
        _, mark_in_text, turn = self._render([*context, messages[-1]], tools).rpartition(_END_OF_CONTEXT)
        if not (mark_in_prompt and mark_in_text and prompt.endswith(header) and text.endswith(turn)):
            raise RowError(
                f"the chat template writes message {len(messages)} in a way that cannot be told from its prompt; "
                "change the row, or set another chat_template"
            )
        shared = _agreement(header, turn)
        start = len(prompt) - len(header) + shared
        return prompt[:start] + turn[shared:], start


def _agreement(one: str, other: str) -> int:
    """How far two texts agree, not counting the `<` that `<think>` and `</think>` happen to share."""
    shared = one[: shared_length(one, other)]
    opened = shared.rfind("<")
    return opened if opened > shared.rfind(">") and shared != one else len(shared)
