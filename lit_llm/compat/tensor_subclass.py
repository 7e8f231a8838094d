"""Private names of torch that a tensor subclass with `__torch_dispatch__` needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Subclass = TypeVar("Subclass", bound=Tensor)


def make_wrapper(subclass: type[Subclass], like: Tensor, device: torch.device) -> Subclass:
    """A tensor with the shape, strides and dtype of `like`, and no storage. torch has no public constructor for it."""
    return Tensor._make_wrapper_subclass(subclass, like.shape, like.stride(), dtype=like.dtype, device=device)


def map_instances(subclass: type, function: Callable[[Any], Tensor], arguments: Any) -> Any:
    """An operator's nested `arguments`, with `function` applied to each `subclass`. torch's pytree is private."""
    return tree_map_only(subclass, function, arguments)


def is_to_copy(operator: object) -> bool:
    """Whether `operator` is the private one that `Tensor.to` dispatches to."""
    return operator is torch.ops.aten._to_copy.default
