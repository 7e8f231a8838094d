"""Collectives that autograd can go back through, for ranks that all go on to compute the same loss."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class _CopyToParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradients[0], ctx.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        pieces = pieces.contiguous()
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradients[0], ctx.group), None


def all_reduce(part: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of the ranks' parts."""
    return part if group.size() == 1 else _AllReduce.apply(part, group)


def copy_to_parallel_region(whole: Tensor, group: ProcessGroup) -> Tensor:
    """What all ranks have, on its way into work that they divide. Going backward, their gradients are added up."""
    return whole if group.size() == 1 else _CopyToParallelRegion.apply(whole, group)


def all_to_all(tensor: Tensor, group: ProcessGroup, split: int, join: int) -> Tensor:
    """Deal `tensor` out along the axis `split`, and line up what the ranks have dealt to this one along `join`."""
    return torch.cat(_AllToAll.apply(torch.stack(tensor.chunk(group.size(), split)), group).unbind(), join)
