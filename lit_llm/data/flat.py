"""Many examples in a few arrays. Every rank looks at all of a step's examples, and makes objects only of its own."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from lit_llm.batch import Example, Tokens


class FlatExamples(NamedTuple):
    ids: np.ndarray  # [tokens]
    loss_mask: np.ndarray  # [tokens]
    bounds: list[int]  # [sequences + 1] where in the tokens each sequence starts, and where the last one ends
    sides: list[int]  # [sequences]
    example_bounds: list[int]  # [examples + 1] likewise for the examples, in the sequences

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return cls(
            ids=np.concatenate([sequence.ids for sequence in sequences]),
            loss_mask=np.concatenate([sequence.loss_mask for sequence in sequences]),
            bounds=list(accumulate((len(sequence.ids) for sequence in sequences), initial=0)),
            sides=[sequence.side for sequence in sequences],
            example_bounds=list(accumulate((len(example.sequences) for example in examples), initial=0)),
        )

    def sequences(self) -> tuple[Tokens, ...]:
        spans = zip(pairwise(self.bounds), self.sides, strict=True)
        return tuple(Tokens(self.ids[start:end], self.loss_mask[start:end], side) for (start, end), side in spans)
