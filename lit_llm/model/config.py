"""Reads and changes a model's config."""

import difflib
from typing import Any

from transformers import PreTrainedConfig

from lit_llm.errors import UserError, first_line

_ROPE_NAMES = ("rope_parameters", "rope_scaling", "rope_theta")


def overridden(config: PreTrainedConfig, written: dict[str, Any], overrides: dict[str, Any]) -> PreTrainedConfig:
    """A config made anew from what its file has `written`, so that derived values follow the `overrides`."""
    values = dict(written)
    known = config.to_dict()
    for name, value in overrides.items():
        key = config.attribute_map.get(name, name)
        if key in _ROPE_NAMES and known.get("rope_parameters"):
            rope = {**known["rope_parameters"], **(values.get("rope_parameters") or {})}
            values = {other: kept for other, kept in values.items() if other not in _ROPE_NAMES}
            values["rope_parameters"] = rope | _rope_settings(key, value)
        elif key not in known:
            close = difflib.get_close_matches(key, list(known), n=1)
            hint = f'; did you mean "{close[0]}"?' if close else ""
            raise UserError(f'config_overrides: {type(config).__name__} has no setting "{name}"{hint}')
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key] = values[key] | value
        else:
            values[key] = value

    if (layers := overrides.get("num_hidden_layers")) is not None:
        for key, value in written.items():
            per_layer = "layer" in key and isinstance(value, list) and len(value) == config.num_hidden_layers
            if per_layer and key not in overrides:
                values[key] = [value[layer % len(value)] for layer in range(layers)]
    try:
        changed = type(config).from_dict(values)
    except Exception as error:  # configs validate themselves, with errors of many types
        raise UserError(f"config_overrides: {first_line(error.__cause__ or error)}") from error
    changed.name_or_path = config.name_or_path
    return changed


def _rope_settings(key: str, value: Any) -> dict[str, Any]:
    """Rotary settings in any of their spellings, as entries of `rope_parameters`."""
    if key == "rope_theta":
        return {key: value}
    if value is None:
        return {"rope_type": "default"}
    if not isinstance(value, dict):
        raise UserError(f"config_overrides: {key} takes settings, as in {{rope_type: yarn, factor: 2.0}}")
    return {"rope_type" if name == "type" else name: setting for name, setting in value.items()}


def expert_count(config: PreTrainedConfig) -> int:
    """The routed experts of a layer, or 0 for a dense model."""
    counts = (getattr(config, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))
    return next((count for count in counts if isinstance(count, int)), 0)


def listed_ids(ids: int | list[int | None] | None) -> list[int]:
    """Configs give a token as one id, several or none."""
    return [one for one in (ids if isinstance(ids, list) else [ids]) if one is not None]
