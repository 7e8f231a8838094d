"""A module's hooks. torch has public methods to add one, but none to list them."""

from collections.abc import Callable

from torch import nn


def forward_hooks(module: nn.Module) -> dict[int, Callable]:
    """The hooks that run after `module.forward`, which tell whether another library has changed the module."""
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable]:
    """The hooks that run before `module.forward`, which tell whether another library has changed the module."""
    return module._forward_pre_hooks
