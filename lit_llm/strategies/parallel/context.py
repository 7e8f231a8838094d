"""Context parallelism: each rank has a slice of the tokens, and in attention all tokens for some heads."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from lit_llm.batch import Batch, Segment
from lit_llm.model.tree import Kernel, Tree
from lit_llm.strategies.parallel.collectives import all_to_all


def local_tokens(batch: Batch, group: ProcessGroup) -> slice:
    size = -(-len(batch.input_ids) // group.size())
    return slice(size * group.rank(), size * (group.rank() + 1))


def padded(batch: Batch, ranks: int) -> Batch:
    """With a sequence without targets at the end, so that the ranks' slices are equally long."""
    tokens = len(batch.input_ids)
    spare = -tokens % ranks
    if not spare:
        return batch
    ids, positions = (F.pad(row, (0, spare)) for row in (batch.input_ids, batch.positions))
    return replace(
        batch, input_ids=ids, positions=positions, segments=(*batch.segments, Segment(tokens, tokens + spare, -1))
    )


class ContextParallelTree(Tree):
    def __init__(
        self, segments: tuple[Segment, ...], device: torch.device, kernel: Kernel, group: ProcessGroup
    ) -> None:
        super().__init__(segments, device, kernel)
        self.group = group

    def gathered(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple:
        ranks = self.group.size()
        if key.shape[1] % ranks:  # too few to divide, so each head takes its own copy
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        parts = (all_to_all(part, self.group, split=1, join=2) for part in (query, key, value))
        return *parts, None if sinks is None else sinks.chunk(ranks)[self.group.rank()]

    def returned(self, output: Tensor) -> Tensor:
        return all_to_all(output, self.group, split=1, join=2)
