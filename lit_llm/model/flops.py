"""The floating-point operations that training on a batch needs, from shapes alone.

Only matrix products count, at two operations for each multiply-add. Going backward, a product is done once more if
its weight trains, and once more if anything before it does. What is computed twice to save memory counts once.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch, Segment
from lit_llm.model.config import expert_count
from lit_llm.model.projector import NAME as PROJECTOR


def training_flops(model: PreTrainedModel, batches: Iterable[Batch], runs_head: bool = True) -> float:
    """The forward and backward passes of `batches`, with the weights that train now. It reads no tensor's values."""
    batches = [batch for batch in batches if not batch.is_dummy]
    tokens = sum(len(batch.input_ids) for batch in batches)
    scored = sum(len(batch.targets) for batch in batches) if runs_head else 0
    config = model.config.get_text_config()
    # A feature projector is too small to count, but if it trains, gradients must reach it through every layer.
    projector = _parts(getattr(model, PROJECTOR, None))
    lookups, head = _parts(model.get_input_embeddings()) | projector, _parts(model.get_output_embeddings())
    active_share = _active_share(config)
    pairs: dict[int | None, int] = {}
    total, gradient_flows = 0.0, any(map(_trains, projector))

    for path, module in _inside_out(model):
        if module not in lookups and not isinstance(module, nn.Embedding):
            rows = scored if module in head else tokens * (active_share if "experts" in path else 1)
            total += sum(2 * rows * size * (1 + trains + gradient_flows) for size, trains in _matrices(module))
        gradient_flows = gradient_flows or _trains(module)
        if _attends(module, config):
            window = _window(module, config)
            if window not in pairs:
                pairs[window] = sum(_attended_pairs(batch.segments, window) for batch in batches)
            total += 2 * pairs[window] * _attention_width(config) * (3 if gradient_flows else 1)
    return total


def _attended_pairs(segments: tuple[Segment, ...], window: int | None) -> int:
    """How many (query, key) pairs a prefix tree has."""

    def in_sequence(length: int) -> int:
        reach = min(length, window or length)
        return reach * (reach + 1) // 2 + (length - reach) * reach

    pairs, depths = 0, list[int]()
    for segment in segments:
        before = depths[segment.parent] if segment.parent >= 0 else 0
        depths.append(before + segment.end - segment.start)
        pairs += in_sequence(depths[-1]) - in_sequence(before)
    return pairs


def _inside_out(module: nn.Module, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """Each module after its parts, which is close to the order of the forward pass."""
    for name, child in module.named_children():
        if name != "original_module":  # peft keeps it beside the copy that runs
            yield from _inside_out(child, (*path, name))
    yield path, module


def _parts(module: nn.Module | None) -> set[nn.Module]:
    return set() if module is None else set(module.modules())


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters(recurse=False))


def _matrices(module: nn.Module) -> list[tuple[int, bool]]:
    """The size of each matrix that the module itself multiplies by, and whether it trains."""
    weights = [(_shape(one), one) for name, one in module.named_parameters(recurse=False) if not name.endswith("bias")]
    found = [(math.prod(shape), weight.requires_grad) for shape, weight in weights if len(shape) > 1]
    if not found and hasattr(module, "in_features") and next(module.children(), None) is None:
        return [(module.in_features * module.out_features, False)]  # type: ignore[operator,list-item]  # quantised
    return found


def _shape(weight: Any) -> tuple[int, ...]:
    """The whole matrix's shape, where ZeRO-3 leaves an empty tensor and bitsandbytes a packed one."""
    packed = getattr(weight, "quant_state", None)
    return getattr(weight, "ds_shape", None) or getattr(packed, "shape", None) or weight.shape


def _active_share(config: Any) -> float:
    """The share of a mixture's experts that one token passes through."""
    experts, chosen = expert_count(config), getattr(config, "num_experts_per_tok", None)
    return chosen / experts if isinstance(chosen, int) and experts else 1.0


def _attends(module: nn.Module, config: Any) -> bool:
    def is_attention(one: nn.Module) -> bool:
        return type(one).__name__.endswith("Attention")

    is_innermost = is_attention(module) and not any(map(is_attention, module.children()))
    return is_innermost and _layer_type(module, config) != "linear_attention"


def _layer_type(attention: nn.Module, config: Any) -> str | None:
    types, layer = getattr(config, "layer_types", None), getattr(attention, "layer_idx", None)
    return types[layer] if types and layer is not None else None


def _window(attention: nn.Module, config: Any) -> int | None:
    return None if _layer_type(attention, config) == "full_attention" else getattr(config, "sliding_window", None)


def _attention_width(config: Any) -> int:
    """The multiply-adds for one pair over all heads: a query with a key, and a weight with a value."""
    usual = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    key, value = (getattr(config, name, None) or usual for name in ("qk_head_dim", "v_head_dim"))
    return config.num_attention_heads * (key + value)
