"""Moves rows from training to validation and test, and finds those that training has seen all the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from lit_llm.data.dataset import Part, Split
from lit_llm.data.store import NO_PROMPT, Corpus
from lit_llm.errors import require
from lit_llm.seeds import permutation
from lit_llm.terminal import counted

HoldoutBy = Literal["seed", "hash"]

_Division = tuple[list[Part], list[list[Part]]]  # what stays for training, and the validation and test parts


@dataclass(frozen=True)
class Holdouts:
    """`amounts` has `holdout` and `test_holdout`, each a share of all rows or a count."""

    amounts: dict[str, float]
    by: HoldoutBy

    def __post_init__(self) -> None:
        require(self.by in get_args(HoldoutBy), f"holdout_by is {self.by!r}; it must be seed or hash")
        for setting, amount in self.amounts.items():
            valid = 0 <= amount < 1 or (amount >= 1 and float(amount).is_integer())
            require(valid, f"{setting} is a share below 1 or a whole number of rows, not {amount}")
            require(
                self.by == "seed" or amount < 1,
                f"{setting}: with holdout_by: hash, give a share such as 0.1, since added rows would move a count",
            )
        require(self.by == "seed" or any(self.amounts.values()), "holdout_by needs data.holdout or data.test_holdout")

    def divide(self, parts: Sequence[Part], seed: int) -> _Division:
        """The examples of one row, such as a document's windows, stay together."""
        if not any(self.amounts.values()):
            return list(parts), [[] for _ in self.amounts]
        return _by_hash(parts, self.amounts) if self.by == "hash" else _by_seed(parts, self.amounts, seed)


def _by_hash(parts: Sequence[Part], amounts: dict[str, float]) -> _Division:
    """Validation takes the lowest hashes and test the highest, so that neither share moves the other's rows."""
    train = []
    held: list[list[Part]] = [[], []]
    for part in parts:
        places = part.column("content") / 2.0**64
        in_validation = places < amounts["holdout"]
        in_test = places > 1 - amounts["test_holdout"]
        train.append(replace(part, entries=part.entries[~(in_validation | in_test)]))
        held[0].append(replace(part, entries=part.entries[in_validation]))
        held[1].append(replace(part, entries=part.entries[in_test]))
    rows = counted(sum(part.rows for part in parts), "row")
    require(Split(train), f"holdout_by: hash leaves none of {rows} to train on; lower the holdout")
    for (setting, amount), taken in zip(amounts.items(), held, strict=True):
        remedy = "raise the share, or remove holdout_by"
        require(Split(taken) or not amount, f"{setting}: by their hashes, {amount:g} takes none of {rows}; {remedy}")
    return train, held


def _by_seed(parts: Sequence[Part], amounts: dict[str, float], seed: int) -> _Division:
    """Each part contributes in proportion to its size."""
    queues = [_in_drawing_order(part, seed) for part in parts]
    total = sum(map(len, queues))
    held = []
    for setting, amount in amounts.items():
        count = max(round(amount * total), 1) if 0 < amount < 1 else int(amount)
        left = sum(map(len, queues))
        require(count < left or not count, f"{setting}: {amount:g} would leave none of {left:,} rows to train on")
        shares = _apportion(count, np.array([len(queue) for queue in queues]))
        held.append([_with_rows(part, queue[:share]) for part, queue, share in zip(parts, queues, shares, strict=True)])
        queues = [queue[share:] for queue, share in zip(queues, shares, strict=True)]
    return [_with_rows(part, queue) for part, queue in zip(parts, queues, strict=True)], held


def _in_drawing_order(part: Part, seed: int) -> np.ndarray:
    # Dropped rows are shuffled too, so that another max_length or tokenizer holds out nearly the same rows.
    is_kept = _flags(part.column("row"), part.corpus)
    order = permutation(len(is_kept), seed, "holdout")
    return order[is_kept[order]]


def _with_rows(part: Part, rows: np.ndarray) -> Part:
    is_wanted = _flags(rows, part.corpus)[part.corpus.column("row")]
    return replace(part, entries=part.entries[is_wanted[part.entries]])


def _flags(rows: np.ndarray, corpus: Corpus) -> np.ndarray:
    """[the corpus's rows] True for `rows`."""
    flags = np.zeros(corpus.totals.rows, bool)
    flags[rows] = True
    return flags


def _apportion(count: int, sizes: np.ndarray) -> np.ndarray:
    """Share `count` out in proportion to `sizes`, by largest remainder."""
    if not count:
        return np.zeros(len(sizes), np.int64)
    shares, remainders = np.divmod(count * sizes, sizes.sum())
    shares[np.argsort(-remainders, kind="stable")[: count - shares.sum()]] += 1
    return shares


def overlaps(name: str, held_out: Split, train: Split, answers_may_differ: bool = False) -> Iterator[str]:
    """Warnings of held-out rows that occur in training, whole or with another answer.

    A row is compared by its first example, since a document's last window may be just a full stop.
    """
    if not (held_out and train):
        return
    firsts = np.flatnonzero(np.concatenate([part.starts_row() for part in held_out.parts]))
    total = counted(held_out.rows, f"{name} row")
    is_repeated = _occurs_in(train, "digest", held_out.column("digest")[firsts])
    if is_repeated.any():
        yield f"{is_repeated.sum():,} of {total} also occur in training, which flatters their loss"
    prompts = held_out.column("prompt")[firsts]
    is_contradicted = _occurs_in(train, "prompt", prompts) & (prompts != NO_PROMPT) & ~is_repeated
    if is_contradicted.any() and not answers_may_differ:
        first = is_contradicted.argmax()
        other = (train.column("prompt") == prompts[first]).argmax()
        yield (
            f"{is_contradicted.sum():,} of {total} have a prompt that occurs in training with another answer "
            f"(such as {_place(held_out, firsts[first])} and {_place(train, other)}); "
            "make the answers agree, or keep each prompt once"
        )


def _occurs_in(split: Split, column: str, digests: np.ndarray) -> np.ndarray:
    known = split.column(column)
    known.sort()
    return known[np.minimum(known.searchsorted(digests), len(known) - 1)] == digests


def _place(split: Split, index: np.integer) -> str:
    part, entry = split.locate(int(index))
    return part.corpus.status(entry).where
