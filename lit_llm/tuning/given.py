"""Makes a `Tuning` of what a module is given."""

from dataclasses import asdict
from typing import Any

from peft import LoraConfig

from lit_llm.errors import UserError, require
from lit_llm.tuning.base import Full, Tuning
from lit_llm.tuning.lora import LoRA

_OUR_NAMES = {"r": "r", "lora_alpha": "alpha", "lora_dropout": "dropout"}
_SAME_NAMES = ("target_modules", "exclude_modules", "modules_to_save", "use_rslora", "use_dora", "bias")
# What a saved adapter's config says of itself. None of it is a way to train.
_OF_THE_FILE = ("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version")


def as_tuning(given: object) -> Tuning:
    if given is None:
        return Full()
    if isinstance(given, Tuning):
        return given
    if isinstance(given, dict):
        return Tuning.from_description(given)
    if type(given) is LoraConfig:
        return _from_peft(given)
    raise UserError(f"tuning is Full(), LoRA(), Rotation() or a peft.LoraConfig, not {type(given).__name__}")


def _from_peft(config: LoraConfig) -> LoRA:
    require(config.task_type in (None, "CAUSAL_LM"), f"the LoraConfig is for {config.task_type}, and not CAUSAL_LM")
    defaults = asdict(LoraConfig())
    others: dict[str, Any] = {
        name: sorted(value) if isinstance(value, set) else value
        for name, value in asdict(config).items()
        if name not in _OF_THE_FILE
    }
    settings = {ours: others.pop(theirs) for theirs, ours in _OUR_NAMES.items()}
    settings |= {name: others.pop(name) for name in _SAME_NAMES}
    others = {name: value for name, value in others.items() if value != defaults[name]}
    if settings["target_modules"] is None:  # peft then chooses by the model's type, where we would take all layers
        others["target_modules"] = settings.pop("target_modules")
    return LoRA(**settings, peft_options=others or None)
