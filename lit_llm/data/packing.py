"""Lays the sequences of a micro-batch out as a prefix tree in one flat row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lit_llm.batch import Batch, Example, Segment, Tokens

# A fork splits attention into parts that must be merged again, which a shorter shared run does not repay.
LEAST_SHARED = 8


@dataclass(frozen=True)
class Packer:
    """Turns examples into a `Batch`.

    Attributes:
        share: Compute once the tokens that sequences have in common at their start.
        trim: Leave out the tokens at a sequence's end whose hidden states predict nothing scored.
        feature_width: That of the run's features, if it has any. Then every batch has frames, though perhaps none.
    """

    share: bool = True
    trim: bool = True
    feature_width: int | None = None

    def inputs(self, sequence: Tokens) -> np.ndarray:
        """The tokens of `sequence` that pass through the model."""
        return sequence.ids[: np.flatnonzero(sequence.loss_mask)[-1]] if self.trim else sequence.ids

    def pack(self, examples: Sequence[Example], is_dummy: bool = False) -> Batch:
        owned = [(owner, sequence) for owner, example in enumerate(examples) for sequence in example.sequences]
        inputs = [self.inputs(sequence) for _, sequence in owned]
        segments, places = self._lay_out(inputs)

        input_ids, positions = np.empty((2, segments[-1].end), np.int64)
        scoring = []
        for (owner, sequence), ids, place in zip(owned, inputs, places, strict=True):
            input_ids[place], positions[place] = ids, np.arange(len(ids))
            scored = np.flatnonzero(sequence.loss_mask)
            scoring.append(np.broadcast_arrays(sequence.ids[scored], place[scored - 1], owner, sequence.side))
        targets, logit_indices, example_ids, sides = torch.from_numpy(np.concatenate(scoring, axis=1)).long()
        last_segments = np.searchsorted(
            [one.end for one in segments], [place[-1] for place in places], "right"
        ).tolist()
        return Batch(
            input_ids=torch.from_numpy(np.maximum(input_ids, 0)),
            positions=torch.from_numpy(positions),
            segments=tuple(segments),
            targets=targets,
            logit_indices=logit_indices,
            example_ids=example_ids,
            sides=sides,
            indices=torch.tensor([example.index for example in examples]),
            leaves=tuple(zip(last_segments, (owner for owner, _ in owned), strict=True)),
            is_dummy=is_dummy,
            **self._frames([examples[owner] for owner, _ in owned], inputs, places),
        )

    def _frames(self, examples: list[Example], inputs: list[np.ndarray], places: list[np.ndarray]) -> dict[str, Any]:
        """Each frame of the row once, however many sequences share it."""
        if self.feature_width is None:
            return {}
        frames, taken = [torch.zeros(0, self.feature_width)], [np.zeros(0, np.int64)]
        for example, ids, place in zip(examples, inputs, places, strict=True):
            if example.frames is not None:
                (new,) = np.nonzero(~np.isin(own := place[ids < 0], np.concatenate(taken)))
                frames.append(example.frames[new])
                taken.append(own[new])
        return {"frames": torch.cat(frames), "frame_places": torch.from_numpy(np.concatenate(taken))}

    def _lay_out(self, inputs: list[np.ndarray]) -> tuple[list[Segment], list[np.ndarray]]:
        """The tree's segments, depth first, and where in the row each sequence's tokens are."""
        order = sorted(range(len(inputs)), key=lambda i: prefix_order(inputs[i]))
        places = [np.empty(len(ids), np.int64) for ids in inputs]
        segments: list[Segment] = []
        # Each branch is sequences that agree on their first `depth` tokens, which `parent` and its ancestors hold.
        pending = [(*branch, 0, -1) for branch in reversed(self._branches(inputs, order, 0))]
        while pending:
            members, agreed, depth, parent = pending.pop()
            start = segments[-1].end if segments else 0
            segments.append(Segment(start, start + agreed - depth, parent))
            for member in members:
                places[member][depth:agreed] = np.arange(start, segments[-1].end)
            longer = [member for member in members if len(inputs[member]) > agreed]
            children = reversed(self._branches(inputs, longer, agreed))
            pending += [(*branch, agreed, len(segments) - 1) for branch in children]
        return segments, places

    def _branches(self, inputs: list[np.ndarray], members: list[int], depth: int) -> list[tuple[list[int], int]]:
        """Group sorted `members` by what they share beyond `depth`, each group with the length that it agrees on."""
        branches = [([member], len(inputs[member])) for member in members[:1]]
        for previous, member in pairwise(members):
            common = common_start(inputs[previous], inputs[member]) if self.share else 0
            if common >= depth + LEAST_SHARED:
                group, agreed = branches[-1]
                branches[-1] = [*group, member], min(agreed, common)
            else:
                branches.append(([member], len(inputs[member])))
        return branches


def prefix_order(ids: np.ndarray) -> bytes:
    """A sort key that makes neighbours of sequences with a common start."""
    return ids.astype(">u4").tobytes()


def common_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
