"""Private names of transformers."""

from collections.abc import Callable, Collection

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import cached_file


def attention_implementation(model: PreTrainedModel) -> str:
    """`set_attn_implementation` has no public getter, and only logs a warning if the model cannot switch."""
    return model.config._attn_implementation


def fp32_module_patterns(model: PreTrainedModel) -> Collection[str]:
    """Patterns of the weights that transformers keeps in fp32 even in a bf16 model. Only its loader applies them."""
    return model._keep_in_fp32_modules_strict or ()


def skipped_tensor_patterns(model: PreTrainedModel) -> Collection[str]:
    """Patterns of the tensors that transformers neither loads nor reports, if a checkpoint has them."""
    return model._keys_to_ignore_on_load_unexpected or ()


def misnamed_on_loading(model: PreTrainedModel, modules: list[str]) -> list[str]:
    """The modules whose adapters peft cannot load, because it applies a faulty renaming of transformers to their keys.

    Laguna's `shared_expert.` has an unescaped dot, so it turns `shared_experts.up_proj` into `shared_experts..up_proj`.
    """
    renamings = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    return [name for name in modules if any(".." in one.rename_source_key(name)[0] for one in renamings)]


def gemma_norm_method(norm_class: type) -> Callable:
    """Gemma's `forward` leaves the formula to this method, so a comparison of two norms' code must include it."""
    return norm_class._norm  # type: ignore[attr-defined]


def saved_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` would write, under the model's own names: a tied weight only once."""
    ignored = model._keys_to_ignore_on_save or ()
    weights = {name: weight for name, weight in model.state_dict().items() if name not in ignored}
    return remove_tied_weights_from_state_dict(weights, model)


def as_in_files(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's weights, named and stacked as its files have them. `save_pretrained` does all at once."""
    return revert_weight_conversion(model, weights)


def names_on_loading(model: PreTrainedModel, names: Collection[str]) -> dict[str, str]:
    """What the loader calls each of these tensors of a checkpoint. Experts that it stacks share one name."""
    mapping = get_model_conversion_mapping(model)
    renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
    converters = [one for one in mapping if isinstance(one, WeightConverter)]
    return {name: rename_source_key(name, renamings, converters)[0] for name in names}


def optional_file(model: str, name: str, **options: str | None) -> str | None:
    """A file of a folder or hub repository. Only private arguments tell a missing file from other errors."""
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(model, name, **quietly, **options)
