"""Prompts a model in the format that it was trained on, turn after turn."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm import terminal
from lit_llm.batch import Tokens
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.chat.adapting import adapted, template_for
from lit_llm.data.chat.choice import choose
from lit_llm.data.formats.prompts import PREAMBLE_ROLES
from lit_llm.data.notes import RowNotes
from lit_llm.data.placeholder import Placeholder
from lit_llm.data.records import Conversation
from lit_llm.data.token_ids import opening_ids, plain_ids
from lit_llm.errors import require
from lit_llm.inference.generation import answer
from lit_llm.inference.loading import PromptFormat
from lit_llm.inference.sampling import Sampling
from lit_llm.model.config import listed_ids
from lit_llm.model.projector import Projector


class Prompter:
    """Turns a chat's messages into token ids. In the `text` format, only the last message is the prompt."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt_format: PromptFormat | None,
        system: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = None
        self.placeholder: Placeholder | None = None
        self.system_messages = [] if system is None else [{"role": "system", "content": system}]
        if prompt_format == "chat" or (prompt_format is None and tokenizer.chat_template):
            require(tokenizer.chat_template, "the model has no chat template, so its format can only be text")
            is_alpaca = tokenizer.chat_template == choose(tokenizer, "alpaca")[1]  # which takes a row's input apart
            self.template = ChatTemplate(tokenizer, "alpaca" if is_alpaca else None, template_kwargs)
        else:
            for name, value in (("system message", system), ("chat_template_kwargs", template_kwargs)):
                require(value is None, f"the model is prompted with bare text, so it takes no {name}")

    @property
    def stop_token_ids(self) -> list[int]:
        return [*(self.template.stop_token_ids if self.template else []), *listed_ids(self.tokenizer.eos_token_id)]

    def ids(self, messages: list[dict[str, str]]) -> list[int]:
        if self.template and self.placeholder:
            marker = self.placeholder.text
            if not any(marker in message["content"] for message in messages):  # then the features come first
                messages = [messages[0] | {"content": f"{marker}\n{messages[0]['content']}"}, *messages[1:]]
            text = self.template.render([*self.system_messages, *messages], prompt=True)
            tokens = np.array(plain_ids(self.placeholder.tokenizer, text))
            return self.placeholder.filled([[Tokens(tokens, tokens < 0)]], self.feature_id)[0][0].ids.tolist()
        if self.template:
            return self.template.prompt_ids([*self.system_messages, *messages])
        text = messages[-1]["content"]
        ids = plain_ids(self.tokenizer, text)
        # In training, a source's last space was part of the target's first token, so that token is left to the model.
        if text.endswith(" ") and plain_ids(self.tokenizer, f"{text}a")[: len(ids)] != ids:
            ids = plain_ids(self.tokenizer, text[:-1])
        opening = opening_ids(self.tokenizer)
        return ids if ids[:1] == opening else opening + ids

    def conversation_ids(self, chat: Conversation) -> list[int]:
        """The ids after which the model answers a row's chat, with the row's tools and template variables."""
        assert self.template is not None
        if len(chat.messages) == 1 and self.template.templated.prompt_length(chat.messages[0]["content"], ""):
            return plain_ids(self.tokenizer, chat.messages[0]["content"])
        notes = RowNotes()
        template = template_for(self.template, [chat], notes)
        chat = adapted(template, chat, notes)
        system = [] if chat.messages[0]["role"] in PREAMBLE_ROLES else self.system_messages
        text = template.render([*system, *template.messages_of(chat)], chat.tools or None, prompt=True)
        return plain_ids(self.tokenizer, text)

    def use_features(self, placeholder: Placeholder, feature_id: str) -> None:
        require(self.template, "features need a model that is prompted in the chat format")
        self.placeholder = placeholder
        self.feature_id = feature_id


@dataclass
class ChatSession:
    """A model and the messages of its chat so far. `max_positions` is its context length, if it has one."""

    model: PreTrainedModel
    prompter: Prompter
    sampling: Sampling
    max_new_tokens: int
    max_positions: int | None
    projector: Projector | None = None
    messages: list[dict[str, str]] = field(default_factory=list)

    def reply(self, text: str, on_text: Callable[[str], None]) -> str | None:
        """Stream the answer to `text` to `on_text`. Returns the limit that cut the answer, if one did."""
        messages, ids = self._truncated([*self.messages, {"role": "user", "content": text}])
        room = min(self.max_new_tokens, self.max_positions - len(ids)) if self.max_positions else self.max_new_tokens
        prompt = [max(token, 0) for token in ids]  # a frame's id is negative
        stops = self.prompter.stop_token_ids
        with self._projecting(ids):
            said, stopped = answer(
                self.model, self.prompter.tokenizer, prompt, room, stops, sampling=self.sampling, on_text=on_text
            )
        if self.prompter.template:
            # A template whose prompt ends in a word writes the space before the answer itself.
            self.messages = [*messages, {"role": "assistant", "content": said.removeprefix(" ")}]
        if stopped:
            return None
        is_asked = room == self.max_new_tokens
        return f"--max_new_tokens {room}" if is_asked else f"the model's limit of {self.max_positions:,} tokens"

    def _projecting(self, ids: list[int]) -> AbstractContextManager:
        if not (self.projector and self.prompter.placeholder):
            return nullcontext()
        frames = self.prompter.placeholder.features[self.prompter.feature_id].to(self.model.device)
        return self.projector.replacing(frames, (torch.tensor(ids, device=self.model.device) < 0).nonzero()[:, 0])

    def _truncated(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest `messages` that leave room for an answer, and their ids."""
        ids = self.prompter.ids(messages)
        limit = self.max_positions
        require(ids, "the prompt is empty")
        if limit is None:
            return messages, ids
        dropped = 0
        while len(messages) > 1 and len(ids) + min(self.max_new_tokens, limit // 2) > limit:
            messages = messages[2:]
            dropped += 1
            ids = self.prompter.ids(messages)
        require(len(ids) < limit, f"the prompt has {len(ids):,} tokens, and the model takes {limit:,} with its answer")
        if dropped:
            terminal.note(f"To stay within {limit:,} tokens, the chat forgets {terminal.counted(dropped, 'turn')}")
        return messages, ids
