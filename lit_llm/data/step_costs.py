"""What a step's examples cost, alone and beside each other. Every rank needs all of it, so it is in arrays."""

from itertools import repeat

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lit_llm.batch import CHOSEN
from lit_llm.data.flat import FlatExamples
from lit_llm.data.packing import LEAST_SHARED, Packer

_BLOCK = 64  # tokens that are compared at a time


class StepCosts:
    """The costs of a step's examples. An example is named by its index in the step.

    Attributes:
        order: [examples] The examples, sorted so that those with a common start are neighbours.
        alone: [examples] The tokens that each computes in a micro-batch of its own.
        targets: [examples] The target tokens of each.
        sequences: [examples] The number of sequences in each.
        tokens: All tokens of the step, before sharing.
        chosen_targets: Its target tokens on the chosen side.
    """

    def __init__(self, flat: FlatExamples, packer: Packer) -> None:
        bounds = np.array(flat.bounds)
        first_sequences = np.array(flat.example_bounds[:-1])
        self.sequences = np.diff(flat.example_bounds)
        example_of = np.repeat(np.arange(len(self.sequences)), self.sequences)
        lengths, targets = _inputs_and_targets(flat)

        self._share = packer.share
        # Big-endian, so that the bytes sort as `prefix_order` does. The zeros let the last block be a whole one.
        self._ids = np.concatenate([flat.ids, np.zeros(_BLOCK, np.int32)], dtype=">i4")
        self._starts = bounds[:-1]
        self._lengths = lengths if packer.trim else np.diff(bounds)

        in_prefix_order = self._sorted_sequences()
        places = np.argsort(example_of[in_prefix_order], kind="stable")
        by_example = in_prefix_order[places]
        saved = self._savings(np.roll(by_example, 1), by_example, where=np.diff(example_of, prepend=-1) == 0)
        self._first = by_example[first_sequences]  # the sequence by which an example finds others with its start

        self.order = np.argsort(places[first_sequences])
        self.alone = np.add.reduceat(self._lengths - saved, first_sequences)
        self.targets = np.add.reduceat(targets, first_sequences)
        self.tokens = len(flat.ids)
        self.chosen_targets = int(targets[np.array(flat.sides) == CHOSEN].sum())

    def shared(self, examples: np.ndarray) -> np.ndarray:
        """The tokens that each of `examples` saves in a micro-batch that holds the one before it."""
        first = self._first[examples]
        return self._savings(np.roll(first, 1), first, where=np.arange(len(first)) > 0)

    def _sorted_sequences(self) -> np.ndarray:
        spans = zip(self._starts.tolist(), (self._starts + self._lengths).tolist(), strict=True)
        keys = [self._ids[start:end].tobytes() for start, end in spans]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def _savings(self, left: np.ndarray, right: np.ndarray, where: np.ndarray) -> np.ndarray:
        """The tokens that pairs of sequences are sure to share in one tree, wherever its other forks fall."""
        blocks = sliding_window_view(self._ids.view(np.int32), _BLOCK)
        shorter = np.minimum(self._lengths[left], self._lengths[right])
        common = np.zeros(len(left), np.int64)
        agreeing = np.flatnonzero(where & self._share)
        while len(agreeing):
            depth = common[agreeing]
            differs = blocks[self._starts[left[agreeing]] + depth] != blocks[self._starts[right[agreeing]] + depth]
            has_forked = differs.any(axis=1)
            common[agreeing] += np.where(has_forked, differs.argmax(axis=1), _BLOCK)
            agreeing = agreeing[~has_forked & (common[agreeing] < shorter[agreeing])]
        return np.maximum(np.minimum(common, shorter) - LEAST_SHARED + 1, 0)


def _inputs_and_targets(flat: FlatExamples) -> tuple[np.ndarray, np.ndarray]:
    """For each sequence, its tokens before the last target, as `Packer.inputs` gives them, and its targets."""
    starts = flat.bounds[:-1]
    last_targets = list(map(flat.loss_mask.tobytes().rfind, repeat(1), starts, flat.bounds[1:]))
    return np.subtract(last_targets, starts), np.add.reduceat(flat.loss_mask, starts, dtype=np.int32)
