"""What keeps a model off the fastest path, as far as its config and modules tell, and the lines that say so."""

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_llm.model.tree import AttentionSpec


def why_no_tree_attention(model: PreTrainedModel, longest: int) -> str | None:
    """What rules out tree attention for sequences of up to `longest` tokens. The weights may be on the meta device."""
    config = model.config.get_text_config()
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it has recurrent or convolutional layers"
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has layers of type {', '.join(sorted(kinds))}"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature depends on a token's place in the row"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            limit = min(config.max_position_embeddings, settings.get("original_max_position_embeddings", longest))
            if longest > limit:
                return f"beyond {limit:,} tokens its rotary scaling depends on the longest sequence in a row"
    return None


def configured_spec(model: PreTrainedModel, dtype: torch.dtype) -> AttentionSpec:
    """The model's attention as its config describes it, for a caller that cannot run the model."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionSpec(
        heads=heads,
        key_heads=getattr(config, "num_key_value_heads", None) or heads,
        key_width=width,
        value_width=width,
        dtype=dtype,
        scale=width**-0.5,
        softcap=getattr(config, "attn_logit_softcapping", None),
    )


def attention_dropout(model: PreTrainedModel) -> float:
    """The dropout rate in training mode, in which the self-check never runs the model."""
    config = model.config.get_text_config()
    names = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    return max(getattr(config, name, None) or 0.0 for name in names)


def plain_path_line(reason: str) -> str:
    return f"The model takes the plain path, one sequence at a time: {reason}"


def blockwise_line(reason: str) -> str:
    return f"Attention runs block by block, which is slower than the flash kernel: {reason}"


def unfused_line(reason: str, is_partly_fused: bool = False) -> str:
    return f"The model runs {'partly ' if is_partly_fused else ''}without fused kernels: {reason}"
