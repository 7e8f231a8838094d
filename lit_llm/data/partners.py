"""Each example's prompt, followed by the answer of a partner: another example of its split, which the seed fixes."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import xxhash

from lit_llm.batch import CHOSEN, REJECTED, Example, Tokens
from lit_llm.data.dataset import Split
from lit_llm.data.flat import FlatExamples
from lit_llm.seeds import permutation


def partners(examples: int, seed: int) -> np.ndarray:
    """[examples] They form one ring, so none is its own partner, and every answer is used once."""
    ring = permutation(examples, seed, "partners")
    found = np.empty_like(ring)
    found[ring] = np.roll(ring, 1)
    return found


class WithPartners(Split):
    """Makes a pair of each example: its mismatched sequence goes on the side that its label leaves free."""

    def __init__(self, split: Split, seed: int, max_length: int) -> None:
        super().__init__(split.parts, split.features)
        self.split = split
        self.partners = partners(len(split), seed)
        self.max_length = max_length

    def __getitem__(self, index: int) -> Example:
        own = self.split[index]
        sequences = sorted([*own.sequences, self.mismatched(own)], key=lambda sequence: sequence.side)
        return replace(own, sequences=tuple(sequences))

    def flat(self, indices: np.ndarray) -> FlatExamples:
        return FlatExamples.of([self[index] for index in indices])

    @cached_property
    def digests(self) -> np.ndarray:
        own = self.split.digests
        facts = np.stack([own, own[self.partners], np.full_like(own, self.max_length)], axis=1)
        return np.fromiter((xxhash.xxh3_64_intdigest(row.tobytes()) for row in facts), np.uint64, len(facts))

    def mismatched(self, own: Example) -> Tokens:
        part, entry = self.locate(self.partners[own.index])
        prompted = own.sequences[-1]
        answered = part.corpus.sequences(entry)[-1]
        prompt = prompted.ids[: prompted.loss_mask.argmax()]
        is_answer = np.logical_or.accumulate(answered.loss_mask) & (answered.ids >= 0)  # without the partner's frames
        ids = np.concatenate([prompt, answered.ids[is_answer]])
        loss_mask = np.concatenate([np.zeros(len(prompt), np.bool_), answered.loss_mask[is_answer]])
        side = REJECTED if own.side == CHOSEN else CHOSEN
        return Tokens(ids[: self.max_length], loss_mask[: self.max_length], side)


class Mismatched(Split):
    """Has only the mismatched sequence of each of those pairs."""

    def __init__(self, pairs: WithPartners) -> None:
        super().__init__(pairs.parts, pairs.features)
        self.pairs = pairs

    def __getitem__(self, index: int) -> Example:
        own = self.pairs.split[index]
        return replace(own, sequences=(self.pairs.mismatched(own),))

    def flat(self, indices: np.ndarray) -> FlatExamples:
        return FlatExamples.of([self[index] for index in indices])
