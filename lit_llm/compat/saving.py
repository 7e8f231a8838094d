"""Private names of transformers that decide how a saved model is loaded again."""

from transformers import GenerationConfig, PreTrainedModel


def fp32_module_names(model: PreTrainedModel) -> set[str]:
    """The modules that transformers loads in fp32 whatever dtype is asked for. No public method lists them."""
    return set(model._keep_in_fp32_modules_strict or ())


def mark_as_edited(generation_config: GenerationConfig) -> None:
    """Otherwise it counts as a copy of the model's config, and loaders may prefer the stop token in that config."""
    generation_config._from_model_config = False
