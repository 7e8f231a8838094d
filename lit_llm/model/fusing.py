"""Faster forward passes for a model's norms and MLPs, lent to it for as long as it scores batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from lit_llm.model.host_kernels import RMSNorm, SwiGLU
from lit_llm.model.layers import layers_of

Fusing = Literal["host", "liger", "compiled"]


@contextmanager
def fused(model: nn.Module, fusing: Fusing | None) -> Iterator[None]:
    forwards = replacements(model, fusing) if fusing else {}
    for part, forward in forwards.items():
        part.forward = MethodType(forward, part)
    try:
        yield
    finally:
        for part in forwards:
            del part.forward


def replacements(model: nn.Module, fusing: Fusing) -> dict[nn.Module, Callable]:
    """The parts that `fusing` can serve, each with its forward pass. One that has been given another keeps it."""
    parts = [part for part in layers_of(model).modules() if "forward" not in vars(part)]
    if fusing == "compiled":
        return {part: _compiled(type(part).forward) for part in parts if _treats_tokens_alike(part)}
    norm, mlp = (_host_norm, _host_mlp) if fusing == "host" else (_liger_norm, _liger_mlp)
    norms = {part: norm for part in parts if _is_copy_of(LlamaRMSNorm, part)}
    mlps = [part for part in parts if _is_copy_of(LlamaMLP, part) and _is_silu(part.act_fn)]
    return norms | {part: mlp for part in mlps if fusing == "liger" or not _is_watched(part)}


def _treats_tokens_alike(part: nn.Module) -> bool:
    """Then one graph serves any batch, as it would not for attention or for the routing of experts."""
    routes = any("expert" in name for name, _ in part.named_children())
    return type(part).__name__.endswith(("RMSNorm", "MLP")) and not routes


def _is_copy_of(original: Any, part: nn.Module) -> bool:
    """transformers gives each family its own copy of Llama's classes. A name would not show a changed formula."""
    ours, theirs = original.forward.__code__, getattr(type(part).forward, "__code__", None)
    return all(getattr(ours, field) == getattr(theirs, field, None) for field in ("co_code", "co_names", "co_consts"))


def _is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def _is_watched(mlp: nn.Module) -> bool:
    """A hook would miss the activation's call, or keep an output that the backward pass overwrites."""
    return any(one._forward_hooks for part in mlp.children() for one in part.modules())


def _host_norm(self: Any, x: Tensor) -> Tensor:
    return RMSNorm.apply(x, self.weight, self.variance_epsilon)


def _host_mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


def _liger_norm(self: Any, x: Tensor) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    # Not in place, since the gradient that reaches a norm may be the residual stream's too.
    return LigerRMSNormFunction.apply(x, self.weight, self.variance_epsilon, 0.0, "llama", False)


def _liger_mlp(self: Any, x: Tensor) -> Tensor:
    from liger_kernel.ops import LigerSiLUMulFunction

    return self.down_proj(LigerSiLUMulFunction.apply(self.gate_proj(x), self.up_proj(x)))


@cache
def _compiled(forward: Callable) -> Callable:
    return torch.compile(forward, dynamic=True)
