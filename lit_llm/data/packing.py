"""Lays the sequences of a micro-batch out as a prefix tree in one flat row."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lit_llm.batch import Batch, Example, Segment, Tokens

# A branch splits attention into parts that must be merged again. A shorter shared prefix does not repay that.
LEAST_SHARED = 8


@dataclass(frozen=True)
class Packer:
    """Turns examples into a `Batch`.

    Attributes:
        share: Compute a prefix that sequences share only once.
        trim: Leave out the tokens at a sequence's end whose hidden states predict no target token.
        feature_width: The width of the run's features, if any. Then every batch has `frames`, which may be empty.
    """

    share: bool = True
    trim: bool = True
    feature_width: int | None = None

    def inputs(self, sequence: Tokens) -> np.ndarray:
        """The tokens of `sequence` that the model computes."""
        return sequence.ids[: np.flatnonzero(sequence.loss_mask)[-1]] if self.trim else sequence.ids

    def pack(self, examples: Sequence[Example], is_dummy: bool = False) -> Batch:
        sequences = [sequence for example in examples for sequence in example.sequences]
        example_of = [number for number, example in enumerate(examples) for _ in example.sequences]
        inputs = [self.inputs(sequence) for sequence in sequences]
        segments, row_indices = self._lay_out(inputs)

        input_ids = np.empty(segments[-1].end, np.int64)
        positions = np.empty_like(input_ids)
        per_target = []
        for sequence, example_id, ids, indices in zip(sequences, example_of, inputs, row_indices, strict=True):
            input_ids[indices] = ids
            positions[indices] = np.arange(len(ids))
            target = np.flatnonzero(sequence.loss_mask)
            per_target.append(np.broadcast_arrays(sequence.ids[target], indices[target - 1], example_id, sequence.side))
        targets, logit_indices, example_ids, sides = torch.from_numpy(np.concatenate(per_target, axis=1)).long()
        segment_ends = [segment.end for segment in segments]
        last_segments = [bisect_right(segment_ends, indices[-1]) for indices in row_indices]
        return Batch(
            input_ids=torch.from_numpy(np.maximum(input_ids, 0)),
            positions=torch.from_numpy(positions),
            segments=tuple(segments),
            targets=targets,
            logit_indices=logit_indices,
            example_ids=example_ids,
            sides=sides,
            indices=torch.tensor([example.index for example in examples]),
            leaves=tuple(zip(last_segments, example_of, strict=True)),
            is_dummy=is_dummy,
            **self._frames([examples[number] for number in example_of], inputs, row_indices),
        )

    def _frames(self, examples: list[Example], inputs: list[np.ndarray], indices: list[np.ndarray]) -> dict[str, Any]:
        """Each frame of the row once, however many sequences share it."""
        if self.feature_width is None:
            return {}
        frames = [torch.zeros(0, self.feature_width)]
        taken = [np.zeros(0, np.int64)]
        for example, ids, row_indices in zip(examples, inputs, indices, strict=True):
            if example.frames is not None:
                frame_indices = row_indices[ids < 0]
                new = np.flatnonzero(~np.isin(frame_indices, np.concatenate(taken)))
                frames.append(example.frames[new])
                taken.append(frame_indices[new])
        return {"frames": torch.cat(frames), "frame_places": torch.from_numpy(np.concatenate(taken))}

    def _lay_out(self, inputs: list[np.ndarray]) -> tuple[list[Segment], list[np.ndarray]]:
        """The tree's segments, depth first, and where in the row each sequence's tokens are."""
        order = sorted(range(len(inputs)), key=lambda i: prefix_order(inputs[i]))
        row_indices = [np.empty(len(ids), np.int64) for ids in inputs]
        segments: list[Segment] = []
        # Each branch is sequences that agree on their first `depth` tokens, which `parent` and its ancestors hold.
        pending = [(*branch, 0, -1) for branch in reversed(self._branches(inputs, order, 0))]
        while pending:
            members, agreed, depth, parent = pending.pop()
            start = segments[-1].end if segments else 0
            segments.append(Segment(start, start + agreed - depth, parent))
            for member in members:
                row_indices[member][depth:agreed] = np.arange(start, segments[-1].end)
            longer = [member for member in members if len(inputs[member]) > agreed]
            children = reversed(self._branches(inputs, longer, agreed))
            pending += [(*branch, agreed, len(segments) - 1) for branch in children]
        return segments, row_indices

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
