"""Generates one answer, and optionally streams it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from lit_llm.inference.sampling import Sampling
from lit_llm.model.config import listed_ids


@torch.no_grad()
def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    max_new_tokens: int,
    stop_token_ids: Sequence[int] = (),
    *,
    sampling: Sampling | None = None,
    on_text: Callable[[str], None] | None = None,
) -> tuple[str, bool]:
    """The text that follows `prompt`, and whether it ended with a stop token. It is streamed to `on_text`."""
    stops = [*stop_token_ids, *listed_ids(model.generation_config.eos_token_id)]
    ids = torch.tensor([prompt], device=model.device)
    settings = (sampling or Sampling()).generate_kwargs()
    settings |= {"max_new_tokens": max_new_tokens, "eos_token_id": stops or None}
    if on_text:
        settings |= {"streamer": _Streamer(tokenizer, stops, on_text), "num_beams": 1}
    new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()
    stopped = new[-1] in stops
    return tokenizer.decode(new[:-1] if stopped else new), stopped


class _Streamer(TextStreamer):
    """Streams all text but the stop token. Other special tokens, such as those around reasoning, are kept."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: list[int], on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.stops = stops
        self.on_text = on_text

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.on_text(text)
