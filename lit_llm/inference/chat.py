"""Prompts a model in the format that it was trained on, turn after turn."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm import terminal
from lit_llm.batch import Tokens
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.placeholder import Placeholder
from lit_llm.data.token_ids import opening_ids, plain_ids
from lit_llm.errors import require
from lit_llm.inference.generation import Sampling, answer
from lit_llm.inference.loading import PromptFormat
from lit_llm.model.config import listed_ids
from lit_llm.model.projector import Projector


class Prompter:
    """Turns what was said into token ids. In the `text` format, each prompt stands alone and is continued."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt_format: PromptFormat | None,
        system: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.template = tokenizer, None
        self.placeholder: Placeholder | None = None
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        if prompt_format == "chat" or (prompt_format is None and tokenizer.chat_template):
            require(tokenizer.chat_template, "the model has no chat template, so its format can only be text")
            self.template = ChatTemplate(tokenizer, kwargs=template_kwargs)
        else:
            for name, value in (("system message", system), ("chat_template_kwargs", template_kwargs)):
                require(value is None, f"the model is prompted with bare text, so it takes no {name}")

    @property
    def stop_token_ids(self) -> list[int]:
        return [*(self.template.stop_token_ids if self.template else []), *listed_ids(self.tokenizer.eos_token_id)]

    def ids(self, turns: list[dict[str, str]]) -> list[int]:
        if self.template and self.placeholder:
            return self._with_frames(self.template, self.placeholder, turns)
        if self.template:
            return self.template.prompt_ids([*self.opening, *turns])
        text = turns[-1]["content"]
        ids = plain_ids(self.tokenizer, text)
        # In training, a source's last space was part of the target's first token, so that token is left to the model.
        if text.endswith(" ") and plain_ids(self.tokenizer, f"{text}a")[: len(ids)] != ids:
            ids = plain_ids(self.tokenizer, text[:-1])
        opening = opening_ids(self.tokenizer)
        return ids if ids[:1] == opening else opening + ids

    def _with_frames(self, template: ChatTemplate, placeholder: Placeholder, turns: list[dict[str, str]]) -> list[int]:
        """Unless the user has placed them, the features come before the first question."""
        if not any(placeholder.text in turn["content"] for turn in turns):
            turns = [turns[0] | {"content": f"{placeholder.text}\n{turns[0]['content']}"}, *turns[1:]]
        ids = np.array(plain_ids(placeholder.tokenizer, template.render([*self.opening, *turns], prompt=True)))
        return placeholder.filled([[Tokens(ids, ids < 0)]], self.feature_id)[0][0].ids.tolist()

    def show(self, placeholder: Placeholder, feature_id: str) -> None:
        require(self.template, "features need a model that is prompted in the chat format")
        self.placeholder, self.feature_id = placeholder, feature_id


@dataclass
class ChatSession:
    """A model and what it has been told. `max_positions` is the most tokens that it takes, if it has a limit."""

    model: PreTrainedModel
    prompter: Prompter
    sampling: Sampling
    max_new_tokens: int
    max_positions: int | None
    projector: Projector | None = None

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.turns: list[dict[str, str]] = []

    def reply(self, text: str, on_text: Callable[[str], None]) -> str | None:
        """Answer `text`, piece by piece. Gives the limit that cut the answer, if one did."""
        turns, ids = self._fitted([*self.turns, {"role": "user", "content": text}])
        room = min(self.max_new_tokens, self.max_positions - len(ids)) if self.max_positions else self.max_new_tokens
        tokenizer, stops = self.prompter.tokenizer, self.prompter.stop_token_ids
        with self._seeing(ids):
            said, stopped = answer(
                self.model, tokenizer, [max(id_, 0) for id_ in ids], room, stops, self.sampling, on_text
            )
        if self.prompter.template:
            # A template whose prompt ends in a word writes the space before the answer itself.
            self.turns = [*turns, {"role": "assistant", "content": said.removeprefix(" ")}]
        if stopped:
            return None
        is_asked = room == self.max_new_tokens
        return f"--max_new_tokens {room}" if is_asked else f"the model's limit of {self.max_positions:,} tokens"

    def _seeing(self, ids: list[int]) -> AbstractContextManager:
        if not (self.projector and self.prompter.placeholder):
            return nullcontext()
        frames = self.prompter.placeholder.features[self.prompter.feature_id].to(self.model.device)
        return self.projector.replacing(frames, (torch.tensor(ids, device=self.model.device) < 0).nonzero()[:, 0])

    def _fitted(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest `turns` that leave room for an answer, and their ids."""
        ids, limit, given = self.prompter.ids(turns), self.max_positions, len(turns)
        require(ids, "the prompt is empty")
        if limit is None:
            return turns, ids
        while len(turns) > 1 and len(ids) + min(self.max_new_tokens, limit // 2) > limit:
            turns = turns[2:]
            ids = self.prompter.ids(turns)
        require(len(ids) < limit, f"the prompt has {len(ids):,} tokens, and the model takes {limit:,} with its answer")
        if forgotten := (given - len(turns)) // 2:
            terminal.note(f"To stay within {limit:,} tokens, the chat forgets {terminal.counted(forgotten, 'turn')}")
        return turns, ids
