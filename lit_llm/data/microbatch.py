"""Splits a step over ranks and micro-batches. That changes its time and memory, never its result."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from lit_llm.batch import CHOSEN, REJECTED, Batch, Example, Step, Tokens
from lit_llm.data.flat import FlatExamples
from lit_llm.data.packing import Packer
from lit_llm.data.step_costs import StepCosts

_TOKENS_PER_PREFIX_TOKEN = 5  # a micro-batch overflows its budget until its shared prefix is a fifth of it
_MOST_TARGETS = 16384  # a shared prefix's targets count again for each sequence, and each takes memory
_DUMMY = Example(tuple(Tokens(np.zeros(2, np.int32), np.array([False, True]), side) for side in (CHOSEN, REJECTED)))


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
        return self.flat_step(FlatExamples.of(examples), examples.__getitem__, rank, source)

    def flat_step(self, flat: FlatExamples, example: Callable[[int], Example], rank: int, source: str | None) -> Step:
        """As `step`. Only the rank's own examples are asked of `example`, by their index in `flat`."""
        costs = StepCosts(flat, self.packer)
        split = self._split(costs)
        batches = [self.packer.pack(list(map(example, members))) for members in split[rank]]
        # Ranks communicate in every micro-batch, so all must make equally many.
        batches += [self.packer.pack([_DUMMY], is_dummy=True)] * (max(self.stages, *map(len, split)) - len(batches))
        if self.even_rows:
            batches = [self._evened(batch, number, split, costs) for number, batch in enumerate(batches)]
        return Step(batches, len(costs.order), tokens=costs.tokens, target_tokens=costs.chosen_targets, source=source)

    def split(self, examples: Sequence[Example]) -> list[list[list[Example]]]:
        """For each rank, the examples of each of its micro-batches."""
        split = self._split(StepCosts(FlatExamples.of(examples), self.packer))
        return [[[examples[index] for index in members] for members in part] for part in split]

    def _split(self, costs: StepCosts) -> list[list[list[int]]]:
        ranks = self._ranks(costs)
        dealt = costs.order[np.argsort(ranks, kind="stable")]
        items = np.stack([dealt, costs.alone[dealt], costs.shared(dealt), costs.targets[dealt]], axis=1)
        bounds = accumulate(np.bincount(ranks, minlength=self.ranks).tolist(), initial=0)
        return [self._micro_batches(items[start:end]) for start, end in pairwise(bounds)]

    def _evened(self, batch: Batch, number: int, split: list[list[list[int]]], costs: StepCosts) -> Batch:
        rows = [costs.sequences[part[number]].sum() if number < len(part) else len(_DUMMY.sequences) for part in split]
        return replace(batch, dummy_rows=int(max(rows)) - len(batch.segments))

    def _ranks(self, costs: StepCosts) -> np.ndarray:
        """The rank of each of `costs.order`. Families are dealt costliest first, to the rank with the least to do."""
        if self.ranks == 1:
            return np.zeros(len(costs.order), np.int64)
        starts, family_costs = self._families(costs)
        ranks = [0] * len(starts)
        loads = [(0, rank) for rank in range(self.ranks)]
        for family in reversed(np.argsort(family_costs, kind="stable").tolist()):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + family_costs[family], rank))
            ranks[family] = rank
        return np.repeat(ranks, np.diff(starts, append=len(costs.order)))

    def _families(self, costs: StepCosts) -> tuple[list[int], list[int]]:
        """The starts and costs of runs in `costs.order` that are cheaper together and small enough to balance."""
        # A start that the whole step shares is computed by every rank, whichever examples it gets.
        everywhere = costs.shared(costs.order[[0, -1]])[1]
        alone_costs = (costs.alone[costs.order] - everywhere).tolist()
        added_costs = (costs.alone[costs.order] - costs.shared(costs.order)).tolist()
        largest = sum(added_costs) / self.ranks / 2
        starts: list[int] = []
        family_costs: list[int] = []
        for place, (alone, added) in enumerate(zip(alone_costs, added_costs, strict=True)):
            if starts and added <= alone / 2 and family_costs[-1] + added <= largest:
                family_costs[-1] += added
            else:
                starts.append(place)
                family_costs.append(alone)
        return starts, family_costs

    def _micro_batches(self, items: np.ndarray) -> list[list[int]]:
        """`items` [examples, 4] has each one's index, its tokens, those shared with the one before, and its targets."""
        overflows = np.minimum(_TOKENS_PER_PREFIX_TOKEN * items[:, 2], self.budget_overflow * self.micro_batch_tokens)
        limits = np.maximum(overflows, self.micro_batch_tokens).tolist()
        batches: list[list[int]] = []
        used = 0
        used_targets = 0
        for example, alone, shared, targets, limit in zip(*items.T.tolist(), limits, strict=True):
            used += alone - shared
            used_targets += targets
            if batches and used <= limit and used_targets <= max(limit, _MOST_TARGETS):
                batches[-1].append(example)
            else:
                batches.append([example])
                used = alone
                used_targets = targets
        while len(batches) < min(max(self.least_micro_batches, self.stages), len(items)):
            fullest = max(range(len(batches)), key=lambda i: len(batches[i]))
            run = batches[fullest]
            batches[fullest : fullest + 1] = run[: len(run) // 2], run[len(run) // 2 :]
        return batches
