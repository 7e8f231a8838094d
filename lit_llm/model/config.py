"""Reads and changes a model's config."""

import difflib
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lit_llm.errors import UserError, first_line, require

_ROPE_NAMES = ("rope_parameters", "rope_scaling", "rope_theta")
_OF_EVERY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor")


def overridden(config: PreTrainedConfig, written: dict[str, Any], overrides: dict[str, Any]) -> PreTrainedConfig:
    """A new config from the values `written` in its file, so that derived values follow the `overrides`."""
    try:
        changed = type(config).from_dict(_values(config, written, overrides))
    except Exception as error:  # configs validate themselves, with errors of many types
        raise UserError(f"config_overrides: {first_line(error.__cause__ or error)}") from error
    changed.name_or_path = config.name_or_path
    return changed


def _values(config: PreTrainedConfig, written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    values = dict(written)
    known = config.to_dict()
    rope = known.get("rope_parameters")
    for name, value in overrides.items():
        key = config.attribute_map.get(name, name)
        if key in _ROPE_NAMES and rope:
            rope = _changed_rope(rope, key, {key: value} if key == "rope_theta" else value)
            values = {other: kept for other, kept in values.items() if other not in _ROPE_NAMES}
            values["rope_parameters"] = rope
        elif key not in known:
            raise UserError(f'{type(config).__name__} has no setting "{name}"{_hint(key, known)}')
        elif isinstance(value, dict) and isinstance(getattr(config, key), PreTrainedConfig):
            values[key] = _values(getattr(config, key), values.get(key) or known[key], value)
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key] = values[key] | value
        else:
            values[key] = value

    layers = overrides.get("num_hidden_layers")
    if isinstance(layers, int):
        for key, value in written.items():
            per_layer = "layer" in key and isinstance(value, list) and len(value) == config.num_hidden_layers
            if per_layer and key not in overrides:
                values[key] = [value[layer % len(value)] for layer in range(layers)]
    return values


def _hint(key: str, known: dict[str, Any]) -> str:
    if ("rope_parameters" if key in _ROPE_NAMES else key) in (known.get("text_config") or ()):
        return "; put it under text_config"
    close = difflib.get_close_matches(key, list(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def _changed_rope(rope: dict[str, Any], key: str, change: Any) -> dict[str, Any]:
    """`rope_parameters` after a `change`. transformers would ignore several of the mistakes that are refused here."""
    require(isinstance(change, dict | None), f"{key} takes settings, as in {{rope_type: yarn, factor: 2.0}}")
    kinds = [kind for kind, settings in rope.items() if isinstance(settings, dict)]
    if kinds:
        changes = dict.fromkeys(kinds) if change is None else change
        require(
            changes.keys() <= set(kinds),
            f"this model has rotary settings for each layer type ({', '.join(kinds)}); "
            f"name the type, as in rope_parameters: {{{kinds[0]}: {{rope_type: linear, factor: 2.0}}}}",
        )
        return rope | {kind: _changed_rope(rope[kind], key, settings) for kind, settings in changes.items()}

    change = {"rope_type": "default"} if change is None else change
    change = {"rope_type" if name == "type" else name: setting for name, setting in change.items()}
    new_type = change.get("rope_type", rope.get("rope_type"))
    if new_type != rope.get("rope_type"):
        types = ["default", *ROPE_INIT_FUNCTIONS]
        require(new_type in types, f'there is no rope_type "{new_type}"; the types are {", ".join(types)}')
        rope = {name: setting for name, setting in rope.items() if name in _OF_EVERY_ROPE_TYPE}
    require(new_type != "default" or "factor" not in change, f"{key}: factor has no effect without a rope_type")
    return rope | change


def expert_count(config: PreTrainedConfig) -> int:
    """The routed experts of a layer, or 0 for a dense model."""
    counts = (getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
    return next((count for count in counts if isinstance(count, int)), 0)


def experts_per_token(config: PreTrainedConfig) -> int:
    """The routed experts that a token passes through in a layer, or 0 if the config does not say."""
    names = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
    return next((count for count in (getattr(config, name, None) for name in names) if isinstance(count, int)), 0)


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The text config as each layer sees it, or once if all see the same. It refuses to give a size that varies."""
    config = config.get_text_config()
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def listed_ids(ids: int | list[int | None] | None) -> list[int]:
    """Configs give a token as one id, several or none."""
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]


def max_positions(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    scaled = (rope.get("original_max_position_embeddings") or limit) * (rope.get("factor") or 1)
    return limit if rope.get("rope_type") == "llama3" else max(limit, int(scaled))
