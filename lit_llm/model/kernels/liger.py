"""Forward passes for a model's norms, gated MLPs and attention that call Liger's Triton kernels."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from lit_llm.compat.torch_ops import is_async_collective
from lit_llm.model.kernels.matching import NormFormula, gate_activation, has_llama_rope, norm_formula, with_rope

_WIDEST_ROW = 65536  # a kernel holds a whole row in one block


def forward_for(part: Any, ops: ModuleType) -> Callable | None:
    """A forward pass for `part` on the autograd functions in `ops`, Liger's or their fakes. None if none fits."""
    formula = norm_formula(part)
    if formula and part.weight.ndim == 1 and len(part.weight) <= _WIDEST_ROW:
        return partial(_norm, function=ops.LigerRMSNormFunction, formula=formula)
    activation = gate_activation(part)
    if activation and getattr(part.gate_proj, "out_features", 0) <= _WIDEST_ROW:
        return partial(_mlp, function=ops.LigerSiLUMulFunction if activation == "silu" else ops.LigerGELUMulFunction)
    if has_llama_rope(part):
        return _attention(type(part).forward, ops.LigerStridedRopeFunction)
    return None


def _norm(self: nn.Module, x: Tensor, function: Any, formula: NormFormula) -> Tensor:
    if is_async_collective(x):
        # Tensor parallelism's all-reduce is still running. Only torch's own operators know to wait for it.
        x = x.clone()
    casting = "gemma" if formula.weighs_in_fp32 else "llama"
    in_place = False  # the gradient that reaches a norm may be the residual stream's too
    return function.apply(x, self.weight, formula.eps, formula.offset, casting, in_place)


def _mlp(self: Any, x: Tensor, function: Any) -> Tensor:
    return self.down_proj(function.apply(self.gate_proj(x), self.up_proj(x)))


@cache
def _attention(forward: Callable, function: Any) -> Callable:
    return with_rope(forward, partial(_rope, function))


def _rope(
    function: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Rotate `q` and `k` [rows, heads, tokens, width] by `cos` and `sin` [rows, tokens, width].

    Of Liger's two kernels this is the one that neither overwrites nor copies its inputs, whatever their layout.
    """
    rows_share_angles = cos.ndim == 3 and len(cos) == 1
    if not rows_share_angles or unsqueeze_dim not in (1, 2):
        return apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)
    heads_dim = unsqueeze_dim
    tokens_dim = 1  # once the heads are moved behind the tokens
    with torch.cuda.device_of(q):  # Triton launches on the current device, and this kernel does not set it
        q, k = function.apply(
            q.transpose(heads_dim, 2), k.transpose(heads_dim, 2), cos[0], sin[0], q.shape[-1], tokens_dim
        )
    return q.transpose(heads_dim, 2), k.transpose(heads_dim, 2)
