"""A prefix tree as calls of the CPU's flash kernel.

Depth first, the queries that see a run of keys are the run itself and the tokens that follow it, up to the end of its
subtree. That is one causal call, with no mask and no copy. Under a sliding window the calls are masked blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from lit_llm.compat.torch_ops import CPU_FLASH_BACKWARD, CPU_FLASH_FORWARD
from lit_llm.model.kernels.blockwise import Block, blocks
from lit_llm.model.tree import TokenIndex, Tree

# The kernel skips masked causal pairs only in blocks of 512 keys, so a shorter segment is worth cutting up.
_RUN_KEYS = 192
_LONG_SEGMENT = 1024


@dataclass(frozen=True)
class CpuCall:
    """A `cascade.Call`, computed in fp32. With no `block` it is causal, from the first query and the first key on."""

    queries: TokenIndex
    keys: TokenIndex
    is_first: bool
    block: Block | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        output, lse = CPU_FLASH_FORWARD.default(*map(_by_head, (query, key, value)), scale=scale, **self._masking())
        return _by_token(output), _by_token(lse)

    def backward(
        self, d_output: Tensor, inputs: Sequence[Tensor], output: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        tensors = map(_by_head, (d_output, *inputs, output, lse))
        gradients = CPU_FLASH_BACKWARD.default(*tensors, scale=scale, **self._masking())
        return [_by_token(gradient) for gradient in gradients]

    def _masking(self) -> dict:
        mask = None if self.block is None else torch.where(self.block.visible(), 0.0, -torch.inf).float()
        return {"attn_mask": mask, "is_causal": mask is None, "dropout_p": 0.0}


def cpu_calls(tree: Tree, window: int | None) -> list[CpuCall]:
    """Calls that cover each (query, key) pair once."""
    if window is not None:
        # The kernel never holds all heads' scores. Only the mask is as large as a block.
        return [CpuCall(block.queries, block.keys, is_first=True, block=block) for block in blocks(tree, window, 1)]
    calls = []
    for (start, end, parent), subtree_end in zip(tree.segments, tree.subtree_ends, strict=True):
        runs = 1 if end - start > _LONG_SEGMENT else math.ceil((end - start) / _RUN_KEYS)
        cuts = [start + (end - start) * number // runs for number in range(runs + 1)]
        for first, stop in pairwise(cuts):
            is_first = parent < 0 and first == start
            calls.append(CpuCall(queries=slice(first, subtree_end), keys=slice(first, stop), is_first=is_first))
    return calls


def _by_head(tensor: Tensor) -> Tensor:
    """[tokens, heads, ...] to [1, heads, tokens, ...], in fp32."""
    return tensor.float().transpose(0, 1)[None]


def _by_token(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)
