"""Private names of `torch.distributed`, DDP and FSDP, and of what tensor and expert parallelism change."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parallel import DistributedDataParallel


def set_ddp_ignored(module: nn.Module, names: list[str]) -> None:
    """Have the next DDP neither broadcast nor reduce these weights. The mark that it leaves on each would be final."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
    for weight in module.parameters():
        vars(weight).pop("_ddp_ignored", None)


def unhook(wrapper: DistributedDataParallel) -> None:
    """A DDP that is only dropped goes on reducing gradients."""
    wrapper._remove_autograd_hooks()


def default_store() -> dist.Store:
    """A new client of the default process group's store, to which torch has no public way."""
    return distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]


def default_timeout(timeout: timedelta) -> AbstractContextManager:
    """Context in which new process groups get this timeout. DeepSpeed and device meshes take none for theirs."""
    return mock.patch.object(distributed_c10d, "_get_default_timeout", return_value=timeout)


def record_trainable(model: FSDPModule) -> None:
    """FSDP notes which weights train at its first forward, which may be a reference's with the adapter switched off."""
    model._get_fsdp_state()._lazy_init()


def shard_offset(weight: DTensor) -> tuple[int, ...]:
    """The index in the whole tensor of this rank's first element, for which torch has no public function."""
    return compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)[1]


def flattened(mesh: DeviceMesh, name: str) -> DeviceMesh:
    """One axis from several, for which torch has no public method. Its process group is created at the first call."""
    return mesh._flatten(name)


@contextmanager
def computing_with(module: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Lets a module's own code work on this rank's shards. `setattr` refuses a plain tensor for a parameter."""
    own = {name: module._parameters[name] for name in weights}
    module._parameters.update(weights)  # type: ignore[arg-type]
    try:
        yield
    finally:
        module._parameters.update(own)


def has_grouped_experts(module: nn.Module) -> bool:
    """transformers gives this flag to the experts whose grouped products can skip another rank's tokens."""
    return hasattr(module, "_is_expert_parallel")


def keep_local_experts(experts: nn.Module, count: int) -> None:
    """Have those products skip the tokens whose expert is numbered `count` or higher."""
    vars(experts).update(_is_expert_parallel=True, num_experts=count)
