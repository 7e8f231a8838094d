"""Fused kernels for a model's norms, MLPs and RoPE, patched in only while it computes log-probs and gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import MethodType
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.compat.torch_modules import forward_hooks
from lit_llm.errors import UserError, first_line
from lit_llm.extras import require_package
from lit_llm.model.kernels import cpu_matmul, liger
from lit_llm.model.kernels.cpu_fused import RMSNorm, Rope, SwiGLU
from lit_llm.model.kernels.matching import gate_activation, has_llama_rope, norm_formula, with_rope
from lit_llm.model.layers import layers_of

# `liger-traced` is for dry runs: it moves and keeps the same tensors as `liger`, and computes nothing.
# `compiled-traced` assumes that the compiler does as well as Liger on the compiled parts, which exclude RoPE.
Fusing = Literal["cpu", "liger", "liger-traced", "compiled", "compiled-traced"]
Kernels = Literal["auto", "liger", "plain", "compiled"]

_LIGER_OPS = {"liger": "liger_kernel.ops", "liger-traced": "lit_llm.model.kernels.liger_fakes"}
_LOG_PROB_KERNELS = {
    "liger": "lit_llm.model.kernels.triton_log_probs",
    "liger-traced": "lit_llm.model.kernels.liger_fakes",
}
_SHARDING_PACKAGES = ("deepspeed.", "torch.distributed.")

# For each model and fusing, the parts that fit. The references are weak, since a pipeline stage drops layers.
_found: WeakKeyDictionary[nn.Module, dict[Fusing, WeakKeyDictionary[nn.Module, Callable]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class FusingChoice:
    """Which fused kernels to try.

    Attributes:
        fusing: With None, the model's own code.
        reason: Why a GPU is left without fused kernels, for all of the model or for some of its parts.
    """

    fusing: Fusing | None = None
    reason: str | None = None


def choose(model: PreTrainedModel, kernels: Kernels, device_type: str, in_half: bool) -> FusingChoice:
    """What the self-check should try. `compiled` is the model's own code still, so it leaves nothing to try."""
    if kernels == "liger":
        require_package("liger_kernel", "kernels: liger")
        choice = _liger_choice(model)
        if choice.fusing is None:
            raise UserError(f"kernels: liger cannot be used: {choice.reason}; set kernels: auto")
        return choice
    if kernels != "auto":
        return FusingChoice()
    if device_type == "cuda":
        return _liger_choice(model)
    if device_type == "cpu" and not in_half and replacements(model, "cpu"):
        return FusingChoice("cpu")
    return FusingChoice()


def _liger_choice(model: PreTrainedModel) -> FusingChoice:
    if not find_spec("liger_kernel"):
        return FusingChoice(reason="liger-kernel is not installed")
    try:
        import_module(_LIGER_OPS["liger"])
    except ImportError as error:
        return FusingChoice(reason=f"liger-kernel cannot be imported ({first_line(error)})")
    return liger_fit(model)


def liger_fit(model: PreTrainedModel) -> FusingChoice:
    """The choice on a machine that has Liger. This function does not need Liger."""
    parts = replacements(model, "liger-traced")
    if not parts:
        return FusingChoice(reason="the model has no part like Llama's")
    kinds: dict[str, Callable] = {"norms": norm_formula, "MLPs": gate_activation}
    if getattr(model.config.get_text_config(), "rope_parameters", None):
        kinds["RoPE"] = has_llama_rope
    unfused = [name for name, recognises in kinds.items() if not any(map(recognises, parts))]
    reason = f"Liger's kernels do not fit the model's {' and '.join(unfused)}" if unfused else None
    return FusingChoice("liger", reason)


def log_prob_kernel(fusing: Fusing | None) -> Callable | None:
    """Our Triton kernel runs beside Liger's, so the self-check passes or drops them together."""
    return import_module(_LOG_PROB_KERNELS[fusing]).log_probs_in_place if fusing in _LOG_PROB_KERNELS else None


@contextmanager
def fused(model: nn.Module, fusing: Fusing | None) -> Iterator[None]:
    """Context in which the model runs `fusing`'s kernels. It must hold during the backward pass too."""
    forwards = replacements(model, fusing) if fusing else {}
    for part, forward in forwards.items():
        part.forward = MethodType(forward, part)
    try:
        yield
    finally:
        for part in forwards:
            del part.forward


def replacements(model: nn.Module, fusing: Fusing) -> dict[nn.Module, Callable]:
    """The parts that `fusing` fits, each with its forward pass. A part that is already patched is left out."""
    found = _found.setdefault(model, {})
    if fusing not in found:
        found[fusing] = WeakKeyDictionary(_find(model, fusing))
    forwards = {part: forward for part, forward in found[fusing].items() if "forward" not in vars(part)}
    if fusing == "compiled":
        return forwards
    return {part: forward for part, forward in forwards.items() if not _is_hooked_mlp(part)}


def _find(model: nn.Module, fusing: Fusing) -> dict[nn.Module, Callable]:
    if fusing == "compiled":
        parts = filter(_treats_tokens_alike, layers_of(model).modules())
        return {part: _compiled(type(part).forward) for part in parts}
    if fusing == "compiled-traced":
        return {part: forward for part, forward in _find(model, "liger-traced").items() if _treats_tokens_alike(part)}
    if fusing == "cpu":
        forwards = {part: _cpu_forward_for(part) for part in model.modules()}
    else:
        ops = import_module(_LIGER_OPS[fusing])
        forwards = {part: liger.forward_for(part, ops) for part in model.modules()}
    return {part: forward for part, forward in forwards.items() if forward}


def _is_hooked_mlp(part: nn.Module) -> bool:
    """A hook would miss the activation's call, or keep an output that the backward pass overwrites.

    The hooks that shard a layer do neither.
    """
    inner = [child for name, child in part.named_children() if name in ("gate_proj", "up_proj", "act_fn")]
    hooks = [hook for child in inner for hook in forward_hooks(child).values()]
    return any(not str(hook.__module__).startswith(_SHARDING_PACKAGES) for hook in hooks)


def _cpu_forward_for(part: nn.Module) -> Callable | None:
    formula = norm_formula(part)
    if formula and formula.offset == 0:
        return _cpu_norm
    if gate_activation(part) == "silu":
        return _cpu_mlp
    if has_llama_rope(part):
        return _cpu_attention(type(part).forward)
    if type(part) is nn.Linear and cpu_matmul.prefers_onednn():
        return _cpu_linear
    return None


def _cpu_norm(self: Any, x: Tensor) -> Tensor:
    return RMSNorm.apply(x, self.weight, self.variance_epsilon)


def _cpu_mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))


@cache
def _cpu_attention(forward: Callable) -> Callable:
    return with_rope(forward, _cpu_rope)


def _cpu_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    angles = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return Rope.apply(q, *angles), Rope.apply(k, *angles)


def _cpu_linear(self: Any, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2) if x.ndim > 2 else x
    is_matrix = isinstance(self.weight, Tensor) and self.weight.ndim == 2
    if rows.ndim != 2 or not is_matrix or not cpu_matmul.suits_onednn(rows, self.weight.T):
        return nn.Linear.forward(self, x)
    output = cpu_matmul.Linear.apply(rows, self.weight, self.bias)
    return output.unflatten(0, x.shape[:-1]) if x.ndim > 2 else output


def _treats_tokens_alike(part: nn.Module) -> bool:
    """Whether one compiled graph fits any batch. That is not so for attention, or for the routing of experts."""
    routes = any("expert" in name for name, _ in part.named_children())
    return type(part).__name__.endswith(("RMSNorm", "MLP")) and not routes


@cache
def _compiled(forward: Callable) -> Callable:
    return torch.compile(forward, dynamic=True)
