"""Answers many prompts in batches, each as if it were alone. The prefix that all of them share is computed once."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor
from transformers import Cache, DynamicCache, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lit_llm.data.token_ids import shared_length
from lit_llm.inference.sampling import Decoding
from lit_llm.model.config import listed_ids, max_positions

_BATCH_TOKENS = 32_768  # most prompt tokens in a batch, which bounds the KV cache when prompts are long
_MOST_BATCHES_SORTED = 8


class Completion(NamedTuple):
    """A generated answer, and whether it ended with a stop token."""

    text: str
    stopped: bool


class BatchGenerator:
    """Answers `prompts`, which are token ids. Each must leave room for one more token in the model's context.

    Where padding could change an answer, as in a recurrent layer, a batch holds prompts of one length only.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[list[int]],
        stop_token_ids: Sequence[int],
        decoding: Decoding,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.stops = [*stop_token_ids, *listed_ids(model.generation_config.eos_token_id)]
        self.decoding = decoding
        longest = max(map(len, prompts), default=0) + decoding.max_new_tokens
        self._pads = _is_blind_to_padding(model, longest)
        # Padding goes between the prefix and the rest, where a sliding window would count it as distance.
        shares = self._pads and len(prompts) > 1 and longest <= _narrowest_window(model)
        self._prefix = reduce(_common_prefix, (prompt[:-1] for prompt in prompts)) if shares else []
        self._prefix_cache: Cache | None = None

    def __iter__(self) -> Iterator[tuple[int, Completion]]:
        """Each prompt's number with its answer, roughly in order."""
        for numbers in self._batches():
            answers = self._generate([self.prompts[number] for number in numbers])
            for number, ids in zip(numbers, answers, strict=True):
                end = next((place for place, token in enumerate(ids) if token in self.stops), None)
                yield number, Completion(self.tokenizer.decode(ids[:end]), stopped=end is not None)

    def _batches(self) -> Iterator[list[int]]:
        """Neighbouring prompts are sorted by length to save padding: few at first, so that the first rows come soon."""
        size = self.decoding.batch_size
        start = 0
        while start < len(self.prompts):
            end = min(start + min(max(start, size), _MOST_BATCHES_SORTED * size), len(self.prompts))
            numbers = sorted(range(start, end), key=lambda number: -len(self.prompts[number]))
            for _, group in groupby(numbers, key=lambda number: self._pads or len(self.prompts[number])):
                waiting = list(group)
                while waiting:
                    count = max(min(size, _BATCH_TOKENS // len(self.prompts[waiting[0]])), 1)
                    yield waiting[:count]
                    waiting = waiting[count:]
            start = end

    @torch.no_grad()
    def _generate(self, prompts: list[list[int]]) -> list[list[int]]:
        limit = max_positions(self.model.config) or math.inf
        rooms = [int(min(self.decoding.max_new_tokens, limit - len(prompt))) for prompt in prompts]
        ids, mask = self._padded(prompts)
        settings = self.decoding.sampling.generate_kwargs()
        settings |= {"input_ids": ids, "eos_token_id": self.stops or None, "num_beams": 1}
        # With the real mask, `generate` would tie its repetition penalty to the first number of rows.
        settings["attention_mask"] = torch.ones_like(ids)
        if not self._pads:
            return self.model.generate(**settings, max_new_tokens=rooms[0])[:, ids.shape[1] :].tolist()
        decode = partial(self._decode, rooms, mask)
        return self.model.generate(**settings, max_new_tokens=min(rooms), custom_generate=decode)

    def _padded(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The ids and the attention mask. A row is padded with a token of its own, for a repetition penalty's sake."""
        width = max(map(len, prompts))
        shared = len(self._prefix)
        ids = []
        mask = []
        for prompt in prompts:
            padding = width - len(prompt)
            ids.append(self._prefix + prompt[:1] * padding + prompt[shared:])
            mask.append([1] * shared + [0] * padding + [1] * (len(prompt) - shared))
        return torch.tensor(ids, device=self.model.device), torch.tensor(mask, device=self.model.device)

    def _decode(
        self,
        rooms: list[int],
        mask: Tensor,
        model: PreTrainedModel,
        ids: Tensor,
        logits_processor: LogitsProcessorList,
        **_: Any,
    ) -> list[list[int]]:
        """A decoding loop for `generate`. Unlike the usual one, it takes a row out of the batch when that is done."""
        cache = self._cache_for(len(ids))
        answers: list[list[int]] = [[] for _ in rooms]
        rows = list(range(len(ids)))
        new_ids = ids[:, len(self._prefix) :]
        while True:
            scores = logits_processor(ids, _next_logits(model, new_ids, mask, cache))
            is_sampled = self.decoding.sampling.temperature > 0
            new_ids = scores.softmax(-1).multinomial(1) if is_sampled else scores.argmax(-1, keepdim=True)
            unfinished = []
            for place, (row, token) in enumerate(zip(rows, new_ids[:, 0].tolist(), strict=True)):
                answers[row].append(token)
                if token not in self.stops and len(answers[row]) < rooms[row]:
                    unfinished.append(place)
            if not unfinished:
                return answers
            if len(unfinished) < len(rows):
                rows = [rows[place] for place in unfinished]
                kept = torch.tensor(unfinished, device=ids.device)
                cache.reorder_cache(kept)
                ids, mask, new_ids = (tensor[kept] for tensor in (ids, mask, new_ids))
            ids = torch.cat([ids, new_ids], dim=1)
            mask = torch.cat([mask, torch.ones_like(new_ids)], dim=1)

    def _cache_for(self, rows: int) -> Cache:
        """A KV cache that holds the shared prefix for each of `rows`."""
        if not self._prefix:
            return DynamicCache(config=self.model.config)
        if self._prefix_cache is None:
            self._prefix_cache = DynamicCache(config=self.model.config)
            ids = torch.tensor([self._prefix], device=self.model.device)
            _next_logits(self.model, ids, torch.ones_like(ids), self._prefix_cache)
        cache = copy.deepcopy(self._prefix_cache)
        cache.batch_repeat_interleave(rows)
        return cache


def _next_logits(model: PreTrainedModel, new_ids: Tensor, mask: Tensor, cache: Cache) -> Tensor:
    """[rows, vocabulary] after `new_ids` [rows, new], which are added to the cache. `mask` covers both."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new_ids.shape[1] :]
    inputs = {"input_ids": new_ids, "attention_mask": mask, "position_ids": positions, "cache": cache}
    return model(**inputs, use_cache=True, logits_to_keep=1).logits[:, -1].float()


def _common_prefix(one: list[int], other: list[int]) -> list[int]:
    return one[: shared_length(one, other)]


def _is_blind_to_padding(model: PreTrainedModel, longest: int) -> bool:
    """Whether a masked token changes nothing, in sequences of up to `longest` tokens."""
    plain = model.get_base_model() if isinstance(model, PeftModel) else model
    arguments = inspect.signature(plain.forward).parameters
    if not arguments.keys() >= {"position_ids", "cache", "logits_to_keep"}:
        return False
    layers = DynamicCache(config=model.config).layers
    only_attends = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # These two kinds change their frequencies with the longest sequence of a batch.
    unscaled_length = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
    is_rescaled = rope.get("rope_type") in ("dynamic", "longrope") and longest > unscaled_length
    generation = model.generation_config
    counts_tokens = generation.no_repeat_ngram_size or generation.min_length or generation.forced_eos_token_id
    is_recurrent = "recurrent" in getattr(config, "block_types", ())  # RecurrentGemma keeps its state outside the cache
    return only_attends and not (is_rescaled or counts_tokens or is_recurrent)


def _narrowest_window(model: PreTrainedModel) -> float:
    windows = [layer.sliding_window for layer in DynamicCache(config=model.config).layers if layer.is_sliding]
    local_window = getattr(model.config, "window_size", None)  # GPT-Neo's, of which its cache knows nothing
    return min([*windows, local_window or math.inf])
