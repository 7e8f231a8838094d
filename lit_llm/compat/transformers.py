"""Private names of transformers."""

from collections.abc import Callable, Collection

from transformers import PreTrainedModel


def attention_implementation(model: PreTrainedModel) -> str:
    """`set_attn_implementation` has no public getter, and only logs a warning if the model cannot switch."""
    return model.config._attn_implementation


def fp32_module_patterns(model: PreTrainedModel) -> Collection[str]:
    """Patterns of the weights that transformers keeps in fp32 even in a bf16 model. Only its loader applies them."""
    return model._keep_in_fp32_modules_strict or ()


def gemma_norm_method(norm_class: type) -> Callable:
    """Gemma's `forward` leaves the formula to this method, so a comparison of two norms' code must include it."""
    return norm_class._norm  # type: ignore[attr-defined]
