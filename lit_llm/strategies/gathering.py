"""Sends the shards of a tensor to the one rank that needs it whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class _Block:
    """The place of a shard in its tensor."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


def gather_shards(shard: Tensor, offset: Sequence[int], shape: Sequence[int], receiver: int) -> Tensor | None:
    """On the rank `receiver`, the tensor of `shape`, on the CPU. Every rank calls this, and the others get None.

    Args:
        shard: This rank's block of the tensor, on its device. It may be empty, or the same as another rank's.
        offset: The index of the block's first element in the tensor.
        shape: The whole tensor's.
        receiver: A global rank.
    """
    rank = dist.get_rank()
    senders = _senders(_all_blocks(shard, offset), receiver)
    if not _tiles(list(senders.values()), shape):
        raise RuntimeError(f"the shards of a tensor of shape {tuple(shape)} overlap or leave gaps: {senders}")
    sizes = [math.prod(senders[one].shape) if one in senders else 0 for one in range(dist.get_world_size())]

    send_sizes = [0] * len(sizes)
    send_sizes[receiver] = sizes[rank]
    receive_sizes = sizes if rank == receiver else [0] * len(sizes)
    received = shard.new_empty(sum(receive_sizes))
    # Unlike `dist.gather`, an all-to-all takes shards of different sizes.
    dist.all_to_all_single(received, shard.flatten()[: sizes[rank]], receive_sizes, send_sizes)
    if rank != receiver:
        return None

    whole = torch.empty(shape, dtype=shard.dtype, device="cpu")
    pieces = received.split(sizes)
    for sender, block in senders.items():
        whole[block.slices].copy_(pieces[sender].view(block.shape))
    return whole


def _all_blocks(shard: Tensor, offset: Sequence[int]) -> list[_Block]:
    own = torch.tensor([list(offset), list(shard.shape)], device=shard.device)
    blocks = own.new_empty(dist.get_world_size(), *own.shape)
    dist.all_gather(list(blocks), own)
    return [_Block(tuple(start), tuple(shape)) for start, shape in blocks.tolist()]


def _senders(blocks: list[_Block], receiver: int) -> dict[int, _Block]:
    """One rank for each block that is not empty. Of several replicas, it is the nearest to the receiver."""
    nearest: dict[_Block, int] = {}
    for rank in sorted(range(len(blocks)), key=lambda rank: abs(rank - receiver)):
        nearest.setdefault(blocks[rank], rank)
    return {rank: block for block, rank in nearest.items() if all(block.shape)}


def _tiles(blocks: list[_Block], shape: Sequence[int]) -> bool:
    """Whether the blocks are a grid that has each element of the tensor once."""
    for axis, size in enumerate(shape if blocks else []):
        spans = sorted({(block.offset[axis], block.offset[axis] + block.shape[axis]) for block in blocks})
        starts, ends = zip(*spans, strict=True)
        if (*starts, size) != (0, *ends):
            return False
    return sum(math.prod(block.shape) for block in blocks) == math.prod(shape)
