"""What a template does with reasoning, tool calls, roles and its generation prompt. Each is probed on first use."""

from functools import cached_property
from typing import NamedTuple

from lit_llm.data.chat import probes
from lit_llm.data.chat.probes import ANSWER, CALL, QUESTION, REASONED_ANSWER, REASONING, RESULT, TOOLS
from lit_llm.data.chat.rendering import Renderer
from lit_llm.data.inline_tags import END_THINK, RESULT_TAG, THINK


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    after: str  # between the closing tag and the answer

    def is_open(self, text: str) -> bool:
        return text.rstrip().endswith(self.opening)

    def is_closed(self, text: str) -> bool:
        return text.rstrip().endswith(self.closing)


THINK_TAGS = ReasoningTags(THINK, END_THINK, "\n\n")
_GEMMA_TAGS = ReasoningTags("<|channel>thought", "<channel|>", "")


class Habits:
    def __init__(self, render: Renderer) -> None:
        self._render = render

    @cached_property
    def reasoning_tags(self) -> ReasoningTags:
        """How to write reasoning that the template leaves out."""
        return _GEMMA_TAGS if _GEMMA_TAGS.closing in self._render.text else THINK_TAGS

    @cached_property
    def generation_prompt(self) -> str:
        """All that comes between a question and its answer."""
        return self._render.probe([QUESTION], prompt=True).rpartition(QUESTION["content"])[2]

    @cached_property
    def has_generation_prompt(self) -> bool:
        """A template without one cannot be served. What it writes after the last message ends the chat."""
        return self._render.probe([QUESTION], prompt=True) != self._render.probe([QUESTION])

    @cached_property
    def needs_reasoning_as_field(self) -> bool:
        """The template has a form of its own for reasoning, and would not bring a think block into that form."""
        as_field = self._render.probe([QUESTION, REASONED_ANSWER])
        if REASONING not in as_field:
            return self.reasoning_tags != THINK_TAGS
        inline = {**ANSWER, "content": f"{THINK}\n{REASONING}\n{END_THINK}\n\n{ANSWER['content']}"}
        return "".join(self._render.probe([QUESTION, inline]).split()) != "".join(as_field.split())

    @cached_property
    def takes_words_and_reasoning_with_calls(self) -> bool:
        return bool(self._render.probe([QUESTION, {**CALL, **REASONED_ANSWER}], TOOLS))

    @cached_property
    def ignores_calls(self) -> bool:
        text = self._render.probe([QUESTION, CALL], TOOLS) or self._render.probe([QUESTION, {**CALL, **ANSWER}], TOOLS)
        return bool(text) and probes.ARGUMENT not in text

    @cached_property
    def needs_call_ids(self) -> bool:
        result = {key: value for key, value in RESULT.items() if key != "tool_call_id"}
        return bool(self._after_result) and not self._render.probe([QUESTION, CALL, result], TOOLS, prompt=True)

    @cached_property
    def takes_results_after_text(self) -> bool:
        """A tool's result may follow an answer that has its call as text, and no `tool_calls`."""
        return RESULT["content"] in self._render.probe([QUESTION, ANSWER, RESULT], prompt=True)

    @cached_property
    def wraps_results(self) -> bool:
        return RESULT_TAG in self._after_result.rpartition(QUESTION["content"])[2]

    @cached_property
    def ignores_developer(self) -> bool:
        developer = {**probes.SYSTEM, "role": "developer"}
        text = self._render.attempt([developer, QUESTION], prompt=True)
        return bool(text) and developer["content"] not in text

    @cached_property
    def ignores_names(self) -> bool:
        name = probes.marker("name")
        return name not in self._render.probe([{**QUESTION, "name": name}], prompt=True)

    @cached_property
    def _after_result(self) -> str:
        return self._render.probe([QUESTION, CALL, RESULT], TOOLS, prompt=True)
