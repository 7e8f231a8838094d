"""Greedy answers."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm.model.config import listed_ids


@torch.no_grad()
def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    max_new_tokens: int,
    stop_token_ids: Sequence[int] = (),
) -> tuple[str, bool]:
    """The text that follows `prompt`, and whether the model ended it by itself."""
    stops = [*stop_token_ids, *listed_ids(model.generation_config.eos_token_id)]
    ids = torch.tensor([prompt], device=model.device)
    settings = {"max_new_tokens": max_new_tokens, "eos_token_id": stops or None, "do_sample": False}
    new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()
    stopped = new[-1] in stops
    return tokenizer.decode(new[:-1] if stopped else new), stopped
