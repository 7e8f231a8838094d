"""Recognises the formulas that fused kernels exist for, in any family's code.

transformers gives each family its own copy of Llama's classes. A name would not show a changed formula, so the
compiled code is compared.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal

from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from lit_llm.compat.transformers import gemma_norm_method
from lit_llm.model.code import rebound, unwrapped

Activation = Literal["silu", "gelu_tanh"]

_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_ROPE = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class NormFormula:
    """`(offset + weight) * x / sqrt(mean(x²) + eps)`.

    Attributes:
        weighs_in_fp32: Whether the result is rounded to the input's dtype after the weight is applied, or before.
    """

    eps: float
    offset: float
    weighs_in_fp32: bool


def norm_formula(part: Any) -> NormFormula | None:
    """The formula of `part`, if it is an RMS norm like Llama's, OLMo 2's or Gemma's."""
    kind = type(part)
    if _is_copy(kind.forward, llama.LlamaRMSNorm.forward):
        return NormFormula(part.variance_epsilon, offset=0.0, weighs_in_fp32=False)
    if _is_copy(kind.forward, Olmo2RMSNorm.forward):
        return NormFormula(part.variance_epsilon, offset=0.0, weighs_in_fp32=True)
    has_gemma_forward = _is_copy(kind.forward, GemmaRMSNorm.forward)
    if has_gemma_forward and _is_copy(gemma_norm_method(kind), gemma_norm_method(GemmaRMSNorm)):
        return NormFormula(part.eps, offset=1.0, weighs_in_fp32=True)
    return None


def gate_activation(part: nn.Module) -> Activation | None:
    """The activation of `part`, if it is a gated MLP like Llama's."""
    if not _is_copy(type(part).forward, llama.LlamaMLP.forward):
        return None
    return _ACTIVATIONS.get(type(part.act_fn).__name__)


def has_llama_rope(part: nn.Module) -> bool:
    """Whether the forward pass of `part` calls a rotary function like Llama's."""
    forward = inspect.unwrap(type(part).forward)
    if not isinstance(forward, FunctionType) or _ROPE not in forward.__code__.co_names:
        return False
    if not _is_copy(unwrapped(forward.__globals__.get(_ROPE)), unwrapped(llama.apply_rotary_pos_emb)):
        return False
    return _is_copy(forward.__globals__.get("rotate_half"), llama.rotate_half)


def with_rope(forward: Any, rope: Callable) -> Callable:
    """A copy of an attention's `forward`, decorators included, that calls `rope` as its rotary function."""
    return rebound(forward, {_ROPE: rope})


def _is_copy(function: Any, original: Any) -> bool:
    both_have_code = isinstance(function, FunctionType) and isinstance(original, FunctionType)
    return both_have_code and _instructions(function) == _instructions(original)


def _instructions(function: FunctionType) -> tuple:
    code = function.__code__
    constants = [constant for constant in code.co_consts if constant not in (None, function.__doc__)]
    return code.co_code, code.co_names, constants, function.__defaults__
