"""Metrics as sums, which add up the same however a step is split. They become means once, by the step's totals."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from lit_llm.batch import Step


@dataclass(frozen=True)
class Sums:
    """Named scalars, summed over target tokens or over examples. A name in both is the sum of the two means."""

    over_tokens: dict[str, Tensor] = field(default_factory=dict)
    over_examples: dict[str, Tensor] = field(default_factory=dict)

    def __add__(self, other: Self) -> Self:
        return type(self)(_added(self.over_tokens, other.over_tokens), _added(self.over_examples, other.over_examples))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        parts = self.over_tokens, self.over_examples
        return type(self)(*({name: change(value) for name, value in part.items()} for part in parts))

    def reduced(self, over_ranks: Callable[[Tensor], Tensor]) -> Self:
        """These sums over all ranks, by one call of `over_ranks`."""
        totals = iter(over_ranks(torch.stack([*self.over_tokens.values(), *self.over_examples.values()])))
        return self.map(lambda _: next(totals))

    def means(self, tokens: int, examples: int) -> dict[str, Tensor]:
        by_token = {name: value / tokens for name, value in self.over_tokens.items()}
        return _added(by_token, {name: value / examples for name, value in self.over_examples.items()})


def _added(first: dict[str, Tensor], second: dict[str, Tensor]) -> dict[str, Tensor]:
    return first | second | {name: first[name] + second[name] for name in first.keys() & second.keys()}


@dataclass(frozen=True)
class Totals:
    """Sums, with the numbers of target tokens and examples that they are over on all ranks together."""

    sums: Sums = field(default_factory=Sums)
    target_tokens: int = 0
    examples: int = 0

    def __add__(self, other: Self) -> Self:
        tokens = self.target_tokens + other.target_tokens
        return type(self)(self.sums + other.sums, tokens, self.examples + other.examples)

    def means(self) -> dict[str, Tensor]:
        return self.sums.means(self.target_tokens, self.examples)


def micro_batch_loss(sums: Sums, step: Step, averaging_ranks: int) -> Tensor:
    """One micro-batch's share of its step's loss. Ranks average their gradients, and each share must count in full."""
    return sums.means(step.target_tokens, step.examples)["loss"] * averaging_ranks
