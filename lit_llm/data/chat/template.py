"""The chat template of a run."""

import copy
import datetime
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_llm.data.chat.answers import AnswerFinder
from lit_llm.data.chat.choice import SET_PER_ROW, choose, variables, with_defaults
from lit_llm.data.chat.habits import Habits
from lit_llm.data.chat.omissions import Omissions
from lit_llm.data.chat.probes import ANSWER, CALL, FOLLOW_UP, QUESTION, REASONED_ANSWER, RESULT, SYSTEM, TOOLS
from lit_llm.data.chat.rendering import Messages, Renderer
from lit_llm.data.chat.templated import TemplatedText
from lit_llm.data.records import Conversation
from lit_llm.data.token_ids import added_tokens, any_of, plain_ids
from lit_llm.errors import RowError

_MOST_VARIANTS = 64


class ChatTemplate:
    """A Jinja chat template, and what probing it has shown. The tokenizer is never changed.

    Args:
        tokenizer: The model's tokenizer.
        choice: A shipped name, `none` to join the texts bare, a file, or Jinja text. By default the tokenizer's own
            template, or `alpaca` if it has none.
        kwargs: Variables for the template, such as `enable_thinking`.
        date: What the template's clock says. By default, the day on which this object is made.

    Attributes:
        name: What to call the template in reports.
        text: The Jinja for the exported tokenizer, with `kwargs` as its defaults.
        is_own: The tokenizer's own template is in use.
        is_fallback: None was chosen and the tokenizer has none.
        uses_date: The template reads the clock.
        settable: The variables that the template reads, and that a row may set.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        choice: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.date = date or datetime.date.today()
        self.is_own = choice is None and bool(tokenizer.chat_template)
        self.is_fallback = choice is None and not self.is_own
        self.name, text = choose(tokenizer, "alpaca" if self.is_fallback else choice)
        read = variables(self.name, text)
        self.uses_date = "strftime_now" in read
        self.settable = read - SET_PER_ROW
        self.kwargs = dict(kwargs or {})
        # Training renders the very text that is exported, so the two cannot drift apart.
        self.text = with_defaults(self.name, text, self.kwargs, tokenizer.special_tokens_map)
        self._set_variables({})
        self._takes_input = self.is_fallback or choice == "alpaca"
        self._special = any_of(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)

    def with_variables(self, row_variables: Mapping[str, Any]) -> "ChatTemplate":
        """This template as a caller of `apply_chat_template` has it who passes these variables too."""
        if not row_variables:
            return self
        key = repr(row_variables)
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            variant = copy.copy(self)
            variant._set_variables({**self._row_variables, **row_variables})
            self._variants[key] = variant
        return self._variants[key]

    def _set_variables(self, row_variables: Mapping[str, Any]) -> None:
        """Makes all that probes the template, since what it finds may depend on the variables."""
        self._row_variables = row_variables
        self._variants: dict[str, ChatTemplate] = {}
        self.render = Renderer(self.tokenizer, self.text, self.date, row_variables)
        self.answers = AnswerFinder(self.render)
        self.omissions = Omissions(self.render)
        self.habits = Habits(self.render)
        self.templated = TemplatedText(self.render, self.answers, self.habits)

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end an assistant's turn, the usual one first. EOS, if the template has no such token."""
        stops = self._stops or filter(None, [self.tokenizer.eos_token])
        return [self.tokenizer.convert_tokens_to_ids(stop) for stop in stops]

    @cached_property
    def special_token_ids(self) -> list[int]:
        """The added tokens that the template itself writes."""
        texts = [
            self.render.attempt([SYSTEM, QUESTION], prompt=True),
            self.render.probe([QUESTION, ANSWER, FOLLOW_UP], prompt=True),
            self.render.probe([QUESTION, ANSWER]),
            self.render.probe([QUESTION, REASONED_ANSWER]),
            self.render.probe([QUESTION, CALL, RESULT, ANSWER], TOOLS),
            *self._stops,
        ]
        added = added_tokens(self.tokenizer)
        return sorted({added[token] for token in any_of(added).findall("\n".join(texts))})

    def prompt_ids(self, messages: Messages) -> list[int]:
        """The ids after which the model writes its answer to `messages`."""
        return plain_ids(self.tokenizer, self.render(messages, prompt=True))

    def messages_of(self, chat: Conversation) -> Messages:
        """The chat's messages. Only the Alpaca template keeps a row's instruction and input separate."""
        if not (self._takes_input and chat.instruction and all(text.strip() for text in chat.instruction)):
            return chat.messages
        last = max(index for index, message in enumerate(chat.messages) if message["role"] == "user")
        instruction, context = chat.instruction
        question = {"role": "user", "content": instruction, "input": context}
        return [*chat.messages[:last], question, *chat.messages[last + 1 :]]

    def spells_special_token(self, messages: Messages) -> bool:
        """Whether some message's text would be read as a special token."""
        return not self.tokenizer.sanitize_control_tokens and any(
            self._special.search(str(value)) for message in messages for value in message.values()
        )

    def ends_an_answer(self, messages: Messages) -> bool:
        """Whether an answer has words, and then the token that the template writes after it."""
        if self.tokenizer.sanitize_control_tokens or not self._stops:
            return False
        stop = self._stops[0]
        answers = (message["content"].strip() for message in messages if message["role"] == "assistant")
        return any(answer.endswith(stop) and answer != stop for answer in answers)

    @cached_property
    def _stops(self) -> list[str]:
        # A template that cannot be handled fails on the first chat, and must not stop a run on raw text.
        with suppress(RowError):
            return list(dict.fromkeys(filter(None, [self.answers.ending.stop, self.answers.call_ending.stop])))
        return []
