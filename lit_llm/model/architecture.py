"""The class that a checkpoint ships as, and the text model inside it."""

import copy
import inspect
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from lit_llm.errors import UserError

_MAPPINGS = {
    AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForImageTextToText: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForMultimodalLM: MODEL_FOR_MULTIMODAL_LM_MAPPING,
}


def auto_class(config: PreTrainedConfig) -> Any:
    """The Auto class that loads the whole checkpoint. `AutoModelForCausalLM` may load only the text model of one."""
    with_own_code = [auto for auto in _MAPPINGS if auto.__name__ in getattr(config, "auto_map", ())]
    classes = {auto: mapping[type(config)] for auto, mapping in _MAPPINGS.items() if type(config) in mapping}
    named = [auto for auto, kind in classes.items() if kind.__name__ in (config.architectures or ())]
    whole = [auto for auto, kind in classes.items() if kind.config_class is type(config)]
    return [*named, *whole, *classes, *with_own_code, AutoModelForCausalLM][0]


def require_language_model(config: PreTrainedConfig) -> None:
    if not hasattr(config, "auto_map") and not any(type(config) in mapping for mapping in _MAPPINGS.values()):
        raise untrainable(config, "it is not a causal language model")


def untrainable(config: PreTrainedConfig, reason: str) -> UserError:
    kind = config.architectures[0] if config.architectures else f"a {config.model_type} model"
    return UserError(f"{config.name_or_path or 'the model'} ({kind}) cannot be trained: {reason}")


def require_causal(model: PreTrainedModel) -> None:
    """Refuse a class that does not turn a row of token ids into logits. The weights may be on the meta device."""
    if model.config.is_encoder_decoder:
        raise untrainable(model.config, "it has an encoder and a decoder, and is not a causal language model")
    if "input_ids" not in inspect.signature(model.forward).parameters or model.get_output_embeddings() is None:
        raise untrainable(model.config, "its class has no forward pass from token ids to a language model's head")


def text_model(model: nn.Module) -> Any:
    """The outermost part that has the text config. For most models that is the model, without peft's wrappers."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not parts:
        return model
    config = parts[0].config.get_text_config()
    return next((part for part in parts if part.config is config), parts[0])


def text_only_view(model: PreTrainedModel) -> PreTrainedModel | None:
    """The layers and head of `model` in the class that `AutoModelForCausalLM` loads, if that is another class.

    Adapters and settings that were written for that class name the same layers differently.
    """
    config = model.config
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal is None or causal.config_class is not type(config.get_text_config()) or text_model(model) is model:
        return None
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        view = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    setattr(view, view.base_model_prefix, text_model(model).base_model)
    view.set_output_embeddings(model.get_output_embeddings())
    return view
