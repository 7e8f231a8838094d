"""The floating-point operations that training on a batch needs, from shapes alone.

Only matmuls count, at two operations for each multiply-add. The backward pass repeats a matmul once if its weight
trains, and once more if any earlier weight trains. Recomputation by gradient checkpointing is not counted.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch, Segment
from lit_llm.model.config import expert_count, experts_per_token, layer_configs
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.model.towers import SetAside
from lit_llm.model.tree import Tree


def training_flops(
    model: PreTrainedModel,
    batches: Iterable[Batch],
    runs_head: bool = True,
    backward: bool = True,
    sliced: Mapping[nn.Module, float] | None = None,
) -> float:
    """The forward pass of `batches`, and the backward pass for the weights that train now. It reads no values.

    Args:
        sliced: For a frozen embedding or head, the share of its rows that train as slices.
    """
    sliced = sliced if sliced and backward else {}
    batches = [batch for batch in batches if not batch.is_dummy]
    tokens = sum(len(batch.input_ids) for batch in batches)
    targets = sum(len(batch.targets) for batch in batches) if runs_head else 0
    config = model.config.get_text_config()
    # A feature projector is too small to count, but if it trains, gradients must reach it through every layer.
    projector = _parts(getattr(model, PROJECTOR, None))
    lookups = _parts(model.get_input_embeddings()) | projector
    head = _parts(model.get_output_embeddings())
    configs = layer_configs(config)
    active_share = _active_share(configs[-1])
    pairs: dict[int | None, int] = {}
    total = 0.0
    gradient_flows = backward and any(map(_trains, projector))

    for path, module in _post_order(model):
        if module not in lookups and not isinstance(module, nn.Embedding | SetAside):
            rows = targets if module in head else tokens * (active_share if "experts" in path else 1)
            matmuls = (2 if gradient_flows else 1) + sliced.get(module, 0)
            for size, trains in _matrices(module):
                total += 2 * rows * size * (matmuls + 1 if backward and trains else matmuls)
        gradient_flows = gradient_flows or (backward and _trains(module)) or module in sliced
        if _attends(module, config):
            own_config = configs[(getattr(module, "layer_idx", None) or 0) % len(configs)]
            window = _window(module, own_config)
            if window not in pairs:
                pairs[window] = sum(_attended_pairs(batch.segments, window) for batch in batches)
            total += 2 * pairs[window] * _attention_width(own_config) * (3 if gradient_flows else 1)
    return total


def causal_pairs(lengths: np.ndarray, window: np.ndarray | int) -> int:
    """The (query, key) pairs of sequences of these `lengths`, in which a query sees at most `window` keys."""
    ramp = np.minimum(lengths, window)
    return int((ramp * (ramp + 1) // 2 + (lengths - ramp) * ramp).sum())


def _attended_pairs(segments: tuple[Segment, ...], window: int | None) -> int:
    """How many (query, key) pairs a prefix tree has."""
    tree = Tree(segments, torch.device("cpu"))
    starts = np.array(tree.positions)
    ends = starts + [len(span) for span in tree.spans]
    return causal_pairs(ends, window or tree.longest) - causal_pairs(starts, window or tree.longest)


def _post_order(module: nn.Module, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """Each module after its children, which is close to the order of the forward pass."""
    for name, child in module.named_children():
        if name != "original_module":  # peft keeps it beside the copy that runs
            yield from _post_order(child, (*path, name))
    yield path, module


def _parts(module: nn.Module | None) -> set[nn.Module]:
    return set() if module is None else set(module.modules())


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters(recurse=False))


def _matrices(module: nn.Module) -> list[tuple[int, bool]]:
    """The size of each matrix that the module itself multiplies by, and whether it trains."""
    weights = [weight for name, weight in module.named_parameters(recurse=False) if not name.endswith("bias")]
    found = [(math.prod(_shape(weight)), weight.requires_grad) for weight in weights if len(_shape(weight)) > 1]
    if not found and hasattr(module, "in_features") and next(module.children(), None) is None:
        return [(module.in_features * module.out_features, False)]  # type: ignore[operator,list-item]  # quantised
    return found


def _shape(weight: Any) -> tuple[int, ...]:
    """The full shape, also where ZeRO-3 leaves an empty tensor or bitsandbytes a quantised one."""
    quant_state = getattr(weight, "quant_state", None)
    return getattr(weight, "ds_shape", None) or getattr(quant_state, "shape", None) or weight.shape


def _active_share(config: Any) -> float:
    """The share of a layer's experts that one token passes through."""
    experts = expert_count(config)
    top_k = experts_per_token(config)
    return top_k / experts if top_k and experts else 1.0


def _attends(module: nn.Module, config: Any) -> bool:
    def is_attention(part: nn.Module) -> bool:
        return type(part).__name__.endswith("Attention")

    is_innermost = is_attention(module) and not any(map(is_attention, module.children()))
    return is_innermost and _layer_type(module, config) != "linear_attention"


def _layer_type(attention: nn.Module, config: Any) -> str | None:
    types = getattr(config, "layer_types", None)
    layer = getattr(attention, "layer_idx", None)
    return types[layer] if types and layer is not None else None


def _window(attention: nn.Module, config: Any) -> int | None:
    return None if _layer_type(attention, config) == "full_attention" else getattr(config, "sliding_window", None)


def _attention_width(config: Any) -> int:
    """The multiply-adds for one pair over all heads: a query with a key, and a weight with a value."""
    usual = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    key, value = (getattr(config, name, None) or usual for name in ("qk_head_dim", "v_head_dim"))
    return config.num_attention_heads * (key + value)
