"""An export's config.json and generation_config.json: the base's own, with only what training changed put in."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from lit_llm import terminal
from lit_llm.checkpoint.format import as_plain_data
from lit_llm.model.config import listed_ids
from lit_llm.policy import Chat

Json = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_INCIDENTAL = {*_DTYPE_KEYS, "_name_or_path", "transformers_version", "architectures"}


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


def write_json(values: Json, path: Path) -> None:
    """A file that says this already stays as it is, byte for byte."""
    if not path.is_file() or read_json(path) != values:
        path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_config(model: PreTrainedModel, published: Json | None, dtype: str, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    values = None if published is None else _patched(published, config, folder / CONFIG_NAME)
    if values is None:
        config.save_pretrained(folder)
        values = read_json(folder / CONFIG_NAME)
    values["architectures"] = [type(model).__name__]
    if not any(key in values for key in _DTYPE_KEYS):
        values["dtype" if published is None else "torch_dtype"] = dtype
    _set_dtype(values, dtype)
    write_json(values, folder / CONFIG_NAME)


def _patched(published: Json, config: PreTrainedConfig, path: Path) -> Json | None:
    """The published values, changed so that they load from `path` as `config`. None if no such change is found."""

    def as_loaded(values: Json) -> Json:
        write_json(values, path)
        return _settings(type(config).from_json_file(path).to_dict())

    if published.get("model_type") != config.model_type:
        return None
    wanted = _settings(config.to_dict())
    before = as_loaded(published)
    for keeps_old_rope in (True, False):
        values = _with_changes(published, before, wanted, keeps_old_rope)
        if as_loaded(values) == wanted:
            if not keeps_old_rope:
                terminal.warn("the changed rotary settings are in the form of transformers 5, which 4 would misread")
            return values
    terminal.warn("config.json is written anew, in the form of transformers 5, which 4 may misread")
    return None


def _settings(values: Json) -> Json:
    """As JSON holds them, at every level, and without what says nothing of the model."""
    plain = as_plain_data(values)
    kept = {key: value for key, value in plain.items() if key not in _INCIDENTAL}
    return {key: _settings(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _with_changes(published: Json, before: Json, after: Json, keeps_old_rope: bool) -> Json:
    values = {key: value for key, value in published.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        if key == "rope_parameters" and key not in published:
            values.pop("rope_scaling", None)
            values |= _old_rope(value) if keeps_old_rope else {key: value}
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(published.get(key), dict):
            values[key] = _with_changes(published[key], before.get(key) or {}, value, keeps_old_rope)
        else:
            values[key] = value
    return values


def _old_rope(rope: Json) -> Json:
    """Rotary settings as transformers 4, Ollama and llama.cpp read them."""
    if "full_attention" in rope:  # Gemma 3 has settings for each kind of layer
        return _old_rope(rope["full_attention"]) | {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    is_scaled = rope.get("rope_type", "default") != "default"
    return {"rope_theta": rope.get("rope_theta"), "rope_scaling": scaling if is_scaled else None}


def _set_dtype(values: Json, dtype: str) -> None:
    for key, value in list(values.items()):
        if key in _DTYPE_KEYS and value is not None:
            values[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict) and key != "quantization_config":
            values[key] = dict(value)
            _set_dtype(values[key], dtype)


def write_generation_config(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: Chat | None, folder: Path
) -> None:
    """With the trained stop tokens first. The base's own file is in `folder` already, if it has one."""
    path = folder / GENERATION_CONFIG_NAME
    own = getattr(model, "generation_config", None) or GenerationConfig()
    values = _with_own_settings(read_json(path), own) if path.is_file() else json.loads(own.to_json_string())
    known_stops = listed_ids(values.get("eos_token_id", own.eos_token_id))
    stops = list(dict.fromkeys(listed_ids([*(chat.stop_token_ids if chat else []), tokenizer.eos_token_id])))
    if not set(stops) <= set(listed_ids(values.get("eos_token_id"))):
        stops = list(dict.fromkeys([*stops, *known_stops]))
        values["eos_token_id"] = stops[0] if len(stops) == 1 else stops
        # With this mark, loaders may prefer the stop token in config.json.
        values.pop("_from_model_config", None)
    if tokenizer.pad_token_id is not None and values.get("pad_token_id") is None:
        values["pad_token_id"] = tokenizer.pad_token_id
    invalid = [key for key in _invalid_settings(values) if key in values]
    if invalid:
        terminal.note(
            f"{GENERATION_CONFIG_NAME} leaves out {', '.join(invalid)}, which transformers finds invalid there"
        )
    write_json({key: value for key, value in values.items() if key not in invalid}, path)


def _with_own_settings(published: Json, own: GenerationConfig) -> Json:
    """With what a program has set in the model's `generation_config` since it was loaded."""
    before, after = (json.loads(one.to_json_string()) for one in (GenerationConfig.from_dict(dict(published)), own))
    if after.get("_from_model_config") and not before.get("_from_model_config"):
        return published  # the model has never read this file
    changed = {key: value for key, value in after.items() if before.get(key) != value and key not in _INCIDENTAL}
    return published | changed


def _invalid_settings(values: Json) -> list[str]:
    """Such as a temperature without `do_sample`. transformers lists them only in its error's text."""
    try:
        GenerationConfig.from_dict(dict(values)).validate(strict=True)
    except ValueError as error:
        return re.findall(r"^- `(\w+)`", str(error), re.MULTILINE)
    return []
