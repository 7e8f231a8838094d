"""Attention for TRL's padding-free batches, in which one row holds several sequences that must not see each other."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

NAME = "torch_varlen"


def fastest_implementation() -> str:
    """The `attn_implementation` to use: a FlashAttention package's if one is installed, and otherwise torch's own."""
    if is_flash_attn_3_available():
        return "flash_attention_3"
    if is_flash_attn_2_available():
        return "flash_attention_2"
    return NAME


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    scaling: float,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]. TRL's collator gives the sequences' boundaries."""
    unsupported = [name for name in ("sliding_window", "softcap", "s_aux") if options.get(name) is not None]
    if unsupported or dropout:
        raise ValueError(f"{NAME} has no {', '.join(unsupported) or 'dropout'}; install flash-attn to run this model")
    # Under autocast, RoPE leaves queries and keys in fp32.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    kernel = sequence_by_sequence if query.device.type == "cpu" else flash
    return kernel(query, key, value, cu_seq_lens_q, max_length_q, scaling).unsqueeze(0), None


def flash(query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, scale: float) -> Tensor:
    """The FlashAttention-2 kernel behind torch's `varlen_attn`, whose arguments for grouped keys vary by version."""
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=boundaries,
        cum_seq_k=boundaries,
        max_q=longest,
        max_k=longest,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )
    return output


def sequence_by_sequence(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, scale: float
) -> Tensor:
    """What `flash` computes, for rehearsals on a CPU, which has no such kernel."""
    outputs = []
    for start, end in pairwise(boundaries.unique().tolist()):
        by_head = [states[start:end].transpose(0, 1) for states in (query, key, value)]
        output = nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


AttentionInterface.register(NAME, attention)
