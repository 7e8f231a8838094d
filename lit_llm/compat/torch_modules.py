"""Private names of `torch.nn.Module`."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import nn


def forward_hooks(module: nn.Module) -> MutableMapping[int, Callable]:
    """The module's own table of forward hooks. torch has no public way to list them."""
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> MutableMapping[int, Callable]:
    """As `forward_hooks`, for the hooks that run before `forward`."""
    return module._forward_pre_hooks


def without_child(module: nn.Module, name: str) -> Any:
    """A shallow copy that lacks one child. `copy.copy` would share the table of children with the original."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules={key: child for key, child in module._modules.items() if key != name})
    return copy
