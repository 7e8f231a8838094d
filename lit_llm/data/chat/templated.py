"""Tells text that has been through this chat template already, and must not go through it again."""

from contextlib import suppress
from functools import cached_property

from lit_llm.data.chat.answers import AnswerFinder
from lit_llm.data.chat.habits import Habits
from lit_llm.data.chat.probes import ANSWER, QUESTION
from lit_llm.data.chat.rendering import Renderer
from lit_llm.data.token_ids import added_tokens, any_of
from lit_llm.errors import RowError

_TAIL = 200  # characters enough for any end of turn


class TemplatedText:
    def __init__(self, render: Renderer, answers: AnswerFinder, habits: Habits) -> None:
        self._render = render
        self._answers = answers
        self._habits = habits

    @cached_property
    def writes_bos(self) -> bool:
        bos = self._render.tokenizer.bos_token
        return bool(bos) and self._chat.startswith(bos)

    def has_answer_header(self, text: str) -> bool:
        return bool(self._header) and self._header in text

    def closes_turn(self, text: str) -> bool:
        """Whether the text ends as the template ends an answer or a chat."""
        return text[-_TAIL:].rstrip().endswith(self._endings)

    def is_chat(self, text: str) -> bool:
        return self.closes_turn(text) and self.has_answer_header(text)

    def prompt_length(self, prompt: str, answer: str) -> int:
        """Where the answer's own words begin in `prompt + answer`, or 0 if the prompt is not templated.

        The header of the answer ends the prompt, or opens the answer where the two were templated apart.
        """
        if not (prompt.startswith(self._first_token) and self._header):
            return 0
        if self._ends_with_header(prompt):
            return len(prompt)
        text = prompt + answer
        start = text.find(self._header, max(len(prompt) - len(self._header), 0))
        if not 0 <= start <= len(prompt):
            return 0
        return len(text) - len(text[start + len(self._header) :].lstrip("\n"))

    def _ends_with_header(self, text: str) -> bool:
        if not self.has_answer_header(text):
            return False
        tags = self._habits.reasoning_tags
        return not text.rpartition(self._header)[2].replace(tags.opening, "").replace(tags.closing, "").strip()

    @cached_property
    def _chat(self) -> str:
        return self._render.probe([QUESTION, ANSWER])

    @cached_property
    def _first_token(self) -> tuple[str, ...]:
        control = any_of(added_tokens(self._render.tokenizer))
        bos = self._render.tokenizer.bos_token or ""
        # Users often remove the BOS, since tokenizers add it.
        found = [control.match(text) for text in (self._chat, self._chat.removeprefix(bos))]
        return tuple(token[0] for token in found if token)

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        with suppress(RowError):
            ending = self._answers.ending
            if ending.stop and not ending.missing:
                end_of_chat = (ending.closing + ending.trailer).rstrip()
                return ending.stop, end_of_chat, self._answers.call_ending.stop or ending.stop
        return ()

    @cached_property
    def _header(self) -> str:
        """What comes between a question and its answer, short of reasoning tags, if an added token is part of that."""
        tags = self._habits.reasoning_tags
        header = self._habits.generation_prompt.partition(tags.opening)[0].partition(tags.closing)[0].strip()
        return header if any_of(added_tokens(self._render.tokenizer)).search(header) else ""
