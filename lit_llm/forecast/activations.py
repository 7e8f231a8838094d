"""The memory that a micro-batch of so many tokens takes at worst, beside the model's state."""

import math
from functools import cache
from typing import NamedTuple

from lit_llm.forecast.synthetic import synthetic_batch
from lit_llm.forecast.tracing import Tracer, Untraceable
from lit_llm.model.scoring import CHUNK_LOGITS

_SHARED_PREFIX = 32  # its length does not matter: any prefix brings in the buffers that merge attention's calls
_ROUGH_NUMBERS_PER_WIDTH = 40  # saved by a layer for each token and hidden unit. Llama's code saves about 35.


class Usage(NamedTuple):
    """In bytes. `saved` for the backward pass is a part of `peak`, and the working weights are not."""

    working_weights: float
    saved: float
    peak: float


class Activations:
    """Every token is assumed to be a target, and every sequence to be as long as the longest."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.why_rough: str | None = None
        self._traced = cache(self._trace)

    def of(self, tokens: int, is_first: bool = False) -> Usage:
        """With `is_first`, the peak includes the gradients, which the micro-batch is the first to make."""
        if self.why_rough is None:
            try:
                estimate = self._in_tree if self.tracer.supports_trees else self._in_rows
                return estimate(tokens, is_first)
            except Untraceable as error:
                self.why_rough = str(error)
        return self._roughly(tokens)

    def _in_tree(self, tokens: int, is_first: bool) -> Usage:
        prefix = min(_SHARED_PREFIX, tokens)
        branch = max(self.tracer.longest - prefix, _SHARED_PREFIX)
        branches, rest = divmod(tokens - prefix, branch)
        lengths = tuple(filter(None, [prefix, *[branch] * branches, rest]))
        return self._traced(lengths, tokens, is_first)

    def _in_rows(self, tokens: int, is_first: bool) -> Usage:
        """The plain path calls the model for each sequence. Tracing them all is slow, and each adds the same."""
        length = min(self.tracer.longest, tokens)
        to_fill_a_chunk = min(tokens - length, self._chunk_tokens) if self.tracer.forward.logit_map else 0
        one = self._traced((length,), length + to_fill_a_chunk, is_first)
        if tokens == length:
            return one
        two = self._traced((length, length), 2 * length + to_fill_a_chunk, is_first)
        further_rows = tokens / length - 1
        saved = one.saved + further_rows * (two.saved - one.saved)
        return Usage(one.working_weights, saved, saved + max(one.peak - one.saved, two.peak - two.saved))

    def _trace(self, lengths: tuple[int, ...], targets: int, is_first: bool) -> Usage:
        batch = synthetic_batch(lengths, targets, is_tree=self.tracer.supports_trees)
        trace = self.tracer.trace(batch, is_first=is_first)
        return Usage(trace.working_weights, trace.activations, trace.peak)

    def _roughly(self, tokens: int) -> Usage:
        tracer = self.tracer
        config = tracer.source.config.get_text_config()
        layers = config.num_hidden_layers
        recomputed = math.ceil(layers / tracer.checkpointing) if tracer.checkpointing else 0
        fully_saved = layers - recomputed + (2 if recomputed else 0)
        numbers = tokens * config.hidden_size * (fully_saved * _ROUGH_NUMBERS_PER_WIDTH + recomputed)
        saved = numbers * tracer.computing_dtype.itemsize
        logits = 8 * min(tokens, self._chunk_tokens) * config.vocab_size
        head_gradients = 0 if tracer.tuning.freezes_base else 8 * config.vocab_size * config.hidden_size
        return Usage(tracer.most_working_weights(), saved, saved + logits + head_gradients)

    @property
    def _chunk_tokens(self) -> int:
        logits = CHUNK_LOGITS.get(self.tracer.trainer_settings.device, CHUNK_LOGITS["cpu"])
        return logits // self.tracer.source.config.get_text_config().vocab_size
