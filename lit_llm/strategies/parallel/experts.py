"""Expert parallelism: ranks that have the same tokens each hold some of the experts, and add up what those give."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from lit_llm.compat.distributed import computing_with, has_grouped_experts, keep_local_experts
from lit_llm.strategies.parallel.collectives import all_reduce, copy_to_parallel_region


def divide(layer: nn.Module, mesh: DeviceMesh) -> Iterator[nn.Parameter]:
    """Yields the weights that stay whole and get only a part of their gradient on each rank: the experts' adapters."""
    for name, outermost in list(layer.named_modules()):
        wrappers = []
        experts = outermost
        while isinstance(experts, ParamWrapper):
            wrappers.append(experts)
            experts = experts.base_layer
        if name.endswith("base_layer") or not has_grouped_experts(experts):
            continue
        for own, weight in list(experts.named_parameters(recurse=False)):
            part = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(experts, own, nn.Parameter(part, weight.requires_grad))
        keep_local_experts(experts, len(part) // mesh.size())
        outermost.forward = partial(_forward, experts, wrappers, mesh)
        for wrapper in wrappers:
            yield from (*wrapper.lora_A.parameters(), *wrapper.lora_B.parameters())


def _forward(
    experts: Any, wrappers: list[Any], mesh: DeviceMesh, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    count = experts.num_experts
    group = mesh.get_group()
    first = count * mesh.get_local_rank()
    weights = {name: weight.to_local() for name, weight in experts.named_parameters(recurse=False)}
    for wrapper in wrappers:
        for adapter in [] if wrapper.disable_adapters else wrapper.active_adapters:
            change = wrapper.get_delta_weight(adapter)[first : first + count]
            weights[wrapper.parameter_name] = weights[wrapper.parameter_name] + change
    is_here = (chosen >= first) & (chosen < first + count)
    inputs = (
        copy_to_parallel_region(hidden, group),
        torch.where(is_here, chosen - first, count),
        copy_to_parallel_region(shares, group) * is_here,
    )
    with computing_with(experts, weights):
        return all_reduce(type(experts).forward(experts, *inputs), group)
