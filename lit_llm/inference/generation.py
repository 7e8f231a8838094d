"""Answers: greedy or sampled, whole or as they are written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from lit_llm.errors import require
from lit_llm.model.config import listed_ids


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. Draws come from torch's global generator.

    Attributes:
        temperature: Divides the logits. With 0, the likeliest token is taken.
        top_p: Draw from the likeliest tokens that together have this probability.
        top_k: Draw from so many of the likeliest tokens.
        min_p: Draw from the tokens that have at least this share of the likeliest one's probability.
        repetition_penalty: Above 1, tokens that have occurred are less likely. By default, the model's own.
    """

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"temperature must be 0 or more, not {self.temperature}")
        for name in ("top_p", "min_p"):
            value = getattr(self, name)
            require(value is None or 0 < value <= 1, f"{name} must be above 0 and at most 1, not {value}")
        require(self.top_k is None or self.top_k > 0, f"top_k must be at least 1, not {self.top_k}")
        penalty = self.repetition_penalty
        require(penalty is None or 0 < penalty < math.inf, f"repetition_penalty must be above 0, not {penalty}")
        for name in ("top_p", "top_k", "min_p"):
            require(self.temperature or getattr(self, name) is None, f"{name} needs a temperature above 0")

    def settings(self) -> dict[str, Any]:
        """Arguments of `generate`. A filter that is not set is off, whatever the model's generation config says."""
        settings: dict[str, Any] = {"do_sample": self.temperature > 0}
        if self.temperature:
            filters = {"top_p": self.top_p or 1.0, "top_k": self.top_k or 0, "min_p": self.min_p or 0.0}
            settings |= {"temperature": float(self.temperature), **filters}
        if self.repetition_penalty:
            settings["repetition_penalty"] = float(self.repetition_penalty)
        return settings


@torch.no_grad()
def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    max_new_tokens: int,
    stop_token_ids: Sequence[int] = (),
    sampling: Sampling | None = None,
    on_text: Callable[[str], None] | None = None,
) -> tuple[str, bool]:
    """The text that follows `prompt`, and whether the model ended it by itself. `on_text` gets it piece by piece."""
    stops = [*stop_token_ids, *listed_ids(model.generation_config.eos_token_id)]
    ids = torch.tensor([prompt], device=model.device)
    settings = {"max_new_tokens": max_new_tokens, "eos_token_id": stops or None, **(sampling or Sampling()).settings()}
    if on_text:
        settings |= {"streamer": _Streamer(tokenizer, stops, on_text), "num_beams": 1}
    new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()
    stopped = new[-1] in stops
    return tokenizer.decode(new[:-1] if stopped else new), stopped


class _Streamer(TextStreamer):
    """Hands on all text but the stop token. Other special tokens, such as those around reasoning, are part of it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: list[int], on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.stops, self.on_text = stops, on_text

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.on_text(text)
