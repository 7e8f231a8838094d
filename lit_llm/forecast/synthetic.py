"""Micro-batches that have a shape and no text, for tracing."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from lit_llm.batch import Batch, Segment


def synthetic_batch(lengths: Sequence[int], targets: int | None = None, is_tree: bool = False) -> Batch:
    """One example with segments of these lengths.

    Args:
        targets: How many target tokens it has. By default, as many as tokens.
        is_tree: Whether the first segment is the others' shared prefix.
    """
    starts = list(accumulate(lengths, initial=0))
    tokens = starts[-1]
    targets = tokens if targets is None else targets
    parents = [0 if is_tree and number else -1 for number in range(len(lengths))]
    return Batch(
        input_ids=torch.zeros(tokens, dtype=torch.long),
        positions=torch.cat([torch.arange(length) for length in lengths]),
        segments=tuple(map(Segment, starts, starts[1:], parents)),
        targets=torch.zeros(targets, dtype=torch.long),
        logit_indices=torch.arange(targets) % tokens,
        example_ids=torch.zeros(targets, dtype=torch.long),
        sides=torch.zeros(targets, dtype=torch.long),
        indices=torch.zeros(1, dtype=torch.long),
    )
