"""A prefix tree as a few calls of CUDA's variable-length flash kernel.

One causal call has each segment attend to itself. In the others, a path of ancestors meets all the queries below it,
with no mask. No key or query is twice in such a call, and their number grows with the logarithm of the tree's size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from lit_llm.compat.torch_ops import CUDA_FLASH_BACKWARD, CUDA_FLASH_FORWARD
from lit_llm.model.tree import TokenIndex, Tree

WIDEST_HEAD = 256
WIDTH_MULTIPLE = 8


class _Piece(NamedTuple):
    """What the kernel takes for one sequence. Neither list is empty: a query with no keys would get an LSE of +inf."""

    queries: list[range]
    keys: list[range]


@dataclass(frozen=True)
class FlashCall:
    """A `cascade.Call`. If it is causal, the kernel aligns each sequence's last query with its last key.

    It uses aten's operators, since `varlen_attn` takes no merged LSE for backward, nor grouped heads in torch 2.11.
    """

    queries: TokenIndex
    keys: TokenIndex
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    is_causal: bool
    window: int | None

    @property
    def is_first(self) -> bool:
        return self.is_causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        output, lse, *_ = CUDA_FLASH_FORWARD.default(
            query, key, value, return_debug_mask=False, scale=scale, **self._layout()
        )
        return output, lse.T

    def backward(
        self, d_output: Tensor, inputs: Sequence[Tensor], output: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        no_random_state = output.new_empty(2, dtype=torch.uint64)  # read only with dropout
        return CUDA_FLASH_BACKWARD.default(
            d_output,
            *inputs,
            out=output,
            logsumexp=lse.T.contiguous(),  # the kernel ignores its strides
            rng_state=no_random_state,
            unused=no_random_state,
            scale=scale,
            **self._layout(),
        )

    def _layout(self) -> dict:
        return {
            "cum_seq_q": self.cu_seqlens_q,
            "cum_seq_k": self.cu_seqlens_k,
            "max_q": self.max_seqlen_q,
            "max_k": self.max_seqlen_k,
            "dropout_p": 0.0,
            "is_causal": self.is_causal,
            "window_size_left": self.window - 1 if self.window else -1,
            "window_size_right": 0 if self.is_causal else -1,
        }


def flash_calls(tree: Tree, window: int | None) -> list[FlashCall]:
    """Calls that cover each (query, key) pair once.

    A segment that reaches past the window sees other ancestor keys with each query. So it takes a copy of the window
    before it into its causal call. Such copies last for one call, which has at most twice the row's keys.
    """
    causal = []
    see_all: list[int] = []
    for number, span in enumerate(tree.spans):
        if window is None or tree.length_through(number) <= window:
            see_all.append(number)
            causal.append(_Piece([span], [span]))
        else:
            causal.append(_Piece([span], [*tree.context(number, span.start, window), span]))

    groups = _grouped(causal, max_keys=2 * tree.segments[-1].end)
    calls = [_call(tree, pieces, is_causal=True, window=window) for pieces in groups]
    return calls + [_call(tree, pieces, is_causal=False, window=None) for pieces in _ancestor_pieces(tree, see_all)]


def _grouped(pieces: list[_Piece], max_keys: int) -> Iterator[list[_Piece]]:
    group: list[_Piece] = []
    keys = 0
    for piece in pieces:
        if keys + _length(piece.keys) > max_keys:
            yield group
            group = []
            keys = 0
        group.append(piece)
        keys += _length(piece.keys)
    yield group


def _ancestor_pieces(tree: Tree, numbers: list[int]) -> Iterator[list[_Piece]]:
    """For each call, the pieces that join these segments to their ancestors: a centroid decomposition.

    A subtree is cut below its centroid. The path down to the cut is seen by everything under it, which is one piece.
    What remains are subtrees of half the size, for the next call. A call for each depth would take 100 for 100 turns.
    """
    subtrees = _subtrees(tree, numbers)
    while subtrees:
        pieces = []
        remaining = []
        for subtree in subtrees:
            path = _path_to_centroid(tree, subtree)
            under = range(tree.segments[path[-1]].end, tree.subtree_ends[path[-1]])
            below = [number for number in subtree if tree.segments[number].start in under]
            above = [number for number in subtree if tree.segments[number].start not in under]
            pieces.append(_Piece([tree.spans[number] for number in below], [tree.spans[number] for number in path]))
            remaining += _subtrees(tree, above) + _subtrees(tree, below)
        yield pieces
        subtrees = remaining


def _subtrees(tree: Tree, numbers: list[int]) -> list[list[int]]:
    """The connected groups of more than one among these segments, each in the row's order."""
    groups: dict[int, list[int]] = {}
    for number in numbers:
        groups[number] = groups.get(tree.segments[number].parent, [])
        groups[number].append(number)
    return [group for number, group in groups.items() if group[0] == number and len(group) > 1]


def _path_to_centroid(tree: Tree, subtree: list[int]) -> list[int]:
    """The segments that, with their descendants, are more than half of `subtree`. They form a path from its root."""
    sizes = dict.fromkeys(subtree, 1)
    for number in reversed(subtree[1:]):
        sizes[tree.segments[number].parent] += sizes[number]
    return [number for number in subtree if 2 * sizes[number] > len(subtree)]


def _call(tree: Tree, pieces: list[_Piece], is_causal: bool, window: int | None) -> FlashCall:
    query_lengths = [_length(piece.queries) for piece in pieces]
    key_lengths = [_length(piece.keys) for piece in pieces]
    return FlashCall(
        queries=tree.select(chain.from_iterable(piece.queries for piece in pieces)),
        keys=tree.select(chain.from_iterable(piece.keys for piece in pieces)),
        cu_seqlens_q=_cumulative(tree, query_lengths),
        cu_seqlens_k=_cumulative(tree, key_lengths),
        # At 1 the kernel takes a path for decoding, which lays grouped heads out differently. A bound will do.
        max_seqlen_q=max(2, *query_lengths),
        max_seqlen_k=max(key_lengths),
        is_causal=is_causal,
        window=window,
    )


def _cumulative(tree: Tree, lengths: list[int]) -> Tensor:
    return tree.upload(torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32))


def _length(spans: list[range]) -> int:
    return sum(map(len, spans))
