"""Has `torch.compile` fuse a model's norms and MLPs. They treat each token by itself, so one graph serves any batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType

import torch
from torch import nn

from lit_llm.model.layers import layers_of


@contextmanager
def fused(model: nn.Module) -> Iterator[None]:
    """Attention and the routing of experts, whose shapes depend on a batch's contents, stay as they are."""
    parts = [part for part in layers_of(model).modules() if type(part).__name__.endswith(("RMSNorm", "MLP"))]
    parts = [part for part in parts if not any("expert" in name for name, _ in part.named_children())]
    for part in parts:
        part.forward = MethodType(_compiled(type(part).forward), part)
    try:
        yield
    finally:
        for part in parts:
            del part.forward


@cache
def _compiled(forward: Callable) -> Callable:
    return torch.compile(forward, dynamic=True)
