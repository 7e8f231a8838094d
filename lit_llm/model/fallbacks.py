"""What keeps a model off the fastest path, as far as its config and modules tell, and the lines that say so."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from lit_llm.extras import install_command
from lit_llm.model.config import layer_configs
from lit_llm.model.kernels.recurrence import Scan
from lit_llm.model.layers import layers_of
from lit_llm.model.mixers import is_mixer, mixers_of, takes_trees
from lit_llm.model.tree import AttentionSpec

# The values of a config's `layer_types` that a prefix tree can pass through.
_WITHOUT_MIXERS = {"full_attention", "sliding_attention", "mlp", "moe"}
_WITH_MIXERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}


def why_no_tree_attention(model: PreTrainedModel, longest: int) -> str | None:
    """What rules out tree attention for sequences of up to `longest` tokens. The weights may be on the meta device."""
    config = model.config.get_text_config()
    unknown = [mixer for mixer in mixers_of(model) if not takes_trees(mixer)]
    if unknown:
        return f"its recurrent layers ({type(unknown[0]).__name__}) are of a kind that takes no prefix tree"
    types = getattr(config, "layer_types", None) or ()
    layers = zip(types, layers_of(model), strict=False)
    kinds = {kind for kind, layer in layers if not (kind in _WITH_MIXERS and any(map(is_mixer, layer.modules())))}
    kinds -= _WITHOUT_MIXERS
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


def configured_specs(model: PreTrainedModel, dtype: torch.dtype) -> list[AttentionSpec]:
    """Each kind of attention that the model's config describes, for a caller that cannot run the model."""
    return list(dict.fromkeys(_spec_of(layer, dtype) for layer in layer_configs(model.config)))


def _spec_of(config: PreTrainedConfig, dtype: torch.dtype) -> AttentionSpec:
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


def slow_scan_line(scan: Scan, is_assumed: bool = False) -> str:
    """With `is_assumed`, the line is for a forecast that counts on the kernels all the same."""
    install = install_command(scan.package)
    if is_assumed:
        return f"The forecast counts on fused kernels for the recurrent layers. Where the run is, {install}"
    return f"The recurrent layers run in plain torch, which is much slower than their fused kernels. Run {install}"


def unfused_line(reason: str, is_partly_fused: bool = False) -> str:
    return f"The model runs {'partly ' if is_partly_fused else ''}without fused kernels: {reason}"
