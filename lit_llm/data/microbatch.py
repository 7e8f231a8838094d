"""Splits a step over ranks and micro-batches. That changes its time and memory, never its result."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lit_llm.batch import CHOSEN, REJECTED, Batch, Example, Step, Tokens
from lit_llm.data.packing import LEAST_SHARED, Packer, common_start, prefix_order

_TOKENS_PER_PREFIX_TOKEN = 5  # a micro-batch overflows its budget until its shared prefix is a fifth of it
_MOST_TARGETS = 16384  # a shared prefix's targets count again for each sequence, and each takes memory
_DUMMY = Example(tuple(Tokens(np.zeros(2, np.int32), np.array([False, True]), side) for side in (CHOSEN, REJECTED)))


@dataclass(frozen=True)
class _Item:
    example: Example
    first: np.ndarray  # the inputs of its first sequence, by which it finds others with the same start
    cost: int  # tokens computed in a micro-batch of its own
    targets: int


@dataclass(frozen=True)
class Splitter:
    """Turns a step's examples into one rank's batches. Every rank works out the same split by itself.

    Attributes:
        micro_batch_tokens: Most tokens in a micro-batch, after sharing. A longer example gets one of its own.
        least_micro_batches: Split a rank's part into at least this many, as far as its examples allow.
        even_rows: On the plain path, have all ranks call the model equally often, as they must if it is sharded.
        stages: A pipeline needs a micro-batch for each stage, and gets dummy batches if there are too few examples.
        budget_overflow: Factor by which a micro-batch may exceed its budget to avoid recomputing a shared prefix.
    """

    packer: Packer
    micro_batch_tokens: int
    least_micro_batches: int = 1
    ranks: int = 1
    even_rows: bool = False
    stages: int = 1
    budget_overflow: int = 1

    def step(self, examples: Sequence[Example], rank: int = 0, source: str | None = None) -> Step:
        split = self.split(examples)
        batches = [self.packer.pack(members) for members in split[rank]]
        # Ranks communicate in every micro-batch, so all must make equally many.
        batches += [self.packer.pack([_DUMMY], is_dummy=True)] * (max(self.stages, *map(len, split)) - len(batches))
        if self.even_rows:
            batches = [self._evened(batch, number, split) for number, batch in enumerate(batches)]
        sequences = [sequence for example in examples for sequence in example.sequences]
        return Step(
            batches,
            examples=len(examples),
            tokens=sum(len(sequence.ids) for sequence in sequences),
            target_tokens=sum(int(sequence.loss_mask.sum()) for sequence in sequences if sequence.side == CHOSEN),
            source=source,
        )

    def split(self, examples: Sequence[Example]) -> list[list[list[Example]]]:
        """For each rank, the examples of each of its micro-batches."""
        items = sorted(map(self._item, examples), key=lambda item: prefix_order(item.first))
        return [[[item.example for item in run] for run in self._micro_batches(part)] for part in self._parts(items)]

    def _evened(self, batch: Batch, number: int, split: list[list[list[Example]]]) -> Batch:
        batches = [part[number] if number < len(part) else [_DUMMY] for part in split]
        most = max(sum(len(example.sequences) for example in members) for members in batches)
        return replace(batch, dummy_rows=most - len(batch.segments))

    def _item(self, example: Example) -> _Item:
        inputs = sorted(map(self.packer.inputs, example.sequences), key=prefix_order)
        saved = sum(self._saving(*neighbours) for neighbours in pairwise(inputs))
        targets = sum(int(sequence.loss_mask.sum()) for sequence in example.sequences)
        return _Item(example, inputs[0], sum(map(len, inputs)) - saved, targets)

    def _saving(self, first: np.ndarray, second: np.ndarray) -> int:
        """The tokens that two sequences are sure to share in one tree, wherever its other forks fall."""
        return max(common_start(first, second) - LEAST_SHARED + 1, 0) if self.packer.share else 0

    def _added_costs(self, items: list[_Item]) -> list[int]:
        """What each item adds to a micro-batch that holds the one before it."""
        rest = [item.cost - self._saving(previous.first, item.first) for previous, item in pairwise(items)]
        return [item.cost for item in items[:1]] + rest

    def _parts(self, items: list[_Item]) -> list[list[_Item]]:
        """Deal families of items to the ranks: the costliest first, each to the rank with the least to do."""
        if self.ranks == 1:
            return [items]
        parts: list[list[int]] = [[] for _ in range(self.ranks)]
        loads = [(0, rank) for rank in range(self.ranks)]
        for cost, members in sorted(self._families(items), reverse=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            parts[rank] += members
        return [[items[i] for i in sorted(part)] for part in parts]

    def _families(self, items: list[_Item]) -> list[tuple[int, list[int]]]:
        """Runs of items that are cheaper together and small enough to balance, each with its cost."""
        # A start that the whole step shares is computed by every rank, whichever items it gets.
        everywhere = self._saving(items[0].first, items[-1].first)
        added = self._added_costs(items)
        largest = sum(added) / self.ranks / 2
        families: list[tuple[int, list[int]]] = []
        for i, item in enumerate(items):
            alone = item.cost - everywhere
            if families and added[i] <= alone / 2 and families[-1][0] + added[i] <= largest:
                families[-1] = families[-1][0] + added[i], [*families[-1][1], i]
            else:
                families.append((alone, [i]))
        return families

    def _micro_batches(self, items: list[_Item]) -> list[list[_Item]]:
        batches: list[list[_Item]] = []
        used = 0
        targets = 0
        for item, added in zip(items, self._added_costs(items), strict=True):
            shared = item.cost - added
            overflow = min(_TOKENS_PER_PREFIX_TOKEN * shared, self.budget_overflow * self.micro_batch_tokens)
            limit = max(self.micro_batch_tokens, overflow)
            if batches and used + added <= limit and targets + item.targets <= max(limit, _MOST_TARGETS):
                batches[-1].append(item)
                used += added
                targets += item.targets
            else:
                batches.append([item])
                used = item.cost
                targets = item.targets
        while len(batches) < min(max(self.least_micro_batches, self.stages), len(items)):
            fullest = max(range(len(batches)), key=lambda i: len(batches[i]))
            run = batches[fullest]
            batches[fullest : fullest + 1] = run[: len(run) // 2], run[len(run) // 2 :]
        return batches
