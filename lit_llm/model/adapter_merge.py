"""Merges LoRA adapters into a model: those of earlier runs when it is loaded, and a trained one for the export."""

import warnings
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError

import torch
from peft import PeftModel, load_peft_weights
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from transformers import PreTrainedModel

from lit_llm.errors import UserError, first_line, require
from lit_llm.model.adapter_folders import read_config
from lit_llm.model.adapter_stage import AdapterStage
from lit_llm.model.architecture import text_only_view
from lit_llm.model.projector import BESIDE_AN_ADAPTER, read_tensors
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.model.spilling import is_spilling, spill

# peft only warns of these, and would go on with a part of the adapter.
_MISFITS = {
    "unexpected adapter keys: ['": "it has weights for layers that the model lacks",
    "missing adapter keys: ['": "it lacks weights for layers that its config names",
}


def merge_saved(model: PreTrainedModel, folder: str) -> AdapterStage:
    """Merge into `model` the adapter that an earlier run saved, and give what that changed. All weights then train."""
    beside = Path(folder) / BESIDE_AN_ADAPTER
    in_full = _load_full_weights(model, beside) if beside.is_file() else set()
    adapted, rename = with_saved_adapter(model, folder)
    stage = AdapterStage.of(adapted, load_peft_weights(folder, device="cpu").keys()).renamed(rename)
    stage.in_full |= in_full
    merged = merge_lora(adapted)
    if merged is not model:
        model.set_output_embeddings(merged.get_output_embeddings())
        _retie(model)
    model.requires_grad_()
    return stage


def with_saved_adapter(
    model: PreTrainedModel, folder: str, setting: str = "adapters"
) -> tuple[PeftModel, Callable[[str], str]]:
    """The adapter on `model` or on its text model, whichever it was made for, and the names that `model` has for it.

    An adapter is refused unless all of its weights fit. The model may be on the meta device.
    """
    try:
        view = view_for_adapter(model, folder)
        rename = names_in_whole(model, view)  # before peft wraps the head
        return _with_adapter(view or model, folder), rename
    except (RuntimeError, ValueError, KeyError, TypeError, EOFError, UnpicklingError, SafetensorError) as error:
        base = read_config(folder).get("base_model_name_or_path")
        mismatch = [line.strip() for line in str(error).splitlines() if "size mismatch" in line]
        reason = mismatch[0] if mismatch else first_line(error)
        raise UserError(f"{setting}: {folder}, made for {base}, does not fit: {reason}") from error


def view_for_adapter(model: PreTrainedModel, folder: str) -> PreTrainedModel | None:
    """The class that has the text model alone, if the adapter was made for it. Its keys are shorter."""
    view = text_only_view(model)
    if view is None:
        return None
    prefix = names_in_whole(model, view)(view.base_model_prefix)
    return None if any(f".{prefix}." in key for key in load_peft_weights(folder, device="cpu")) else view


def names_in_whole(model: PreTrainedModel, view: PreTrainedModel | None) -> Callable[[str], str]:
    """A function from the name of a module or weight in `view` to its name in `model`."""
    names = {part: name for name, part in model.named_modules()}
    roots = {name: names[part] for name, part in view.named_children() if part in names} if view else {}

    def rename(name: str) -> str:
        root, dot, rest = name.partition(".")
        return roots.get(root, root) + dot + rest

    return rename


def _with_adapter(model: PreTrainedModel, folder: str) -> PeftModel:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        warnings.filterwarnings("error", "(?s).*(unexpected|missing) adapter keys")
        try:
            return PeftModel.from_pretrained(model, folder, torch_device="cpu")
        except UserWarning as warning:
            found = {problem: str(warning).partition(words)[2].partition("'")[0] for words, problem in _MISFITS.items()}
            problems = [f"{problem}, such as {key}" for problem, key in found.items() if key]
            raise ValueError(problems[0] if problems else str(warning)) from None


def _load_full_weights(model: PreTrainedModel, file: Path) -> set[str]:
    """Load the weights that were trained in full beside an adapter, but for the projector's. Gives their modules."""
    tensors = read_tensors(file).items()
    weights = {name.removeprefix("base_model.model."): one for name, one in tensors if PROJECTOR not in name}
    own = model.state_dict(keep_vars=True)
    unfit = [name for name, one in weights.items() if name not in own or own[name].shape != one.shape]
    require(not unfit, f"adapters: {file} has weights that do not fit the model, such as {''.join(unfit[:1])}")
    model.load_state_dict(weights, strict=False)
    changed = {own[name] for name in weights}
    return {name.rpartition(".")[0] for name, weight in own.items() if weight in changed}


def merge_lora(adapted: PeftModel) -> PreTrainedModel:
    """A plain model that computes the same as `adapted`. The merge is in place, so `adapted` cannot be used again."""
    embeddings = adapted.get_input_embeddings()
    head = adapted.get_output_embeddings()
    if hasattr(embeddings, "lora_A") or hasattr(head, "lora_A"):
        # Untie them, since merging into one of two tied matrices would change the other too.
        head = getattr(head, "base_layer", head)
        head.weight = type(head.weight)(head.weight.detach().clone())
    # Read before the merge, in which peft may change it, and then not for the text model.
    was_tied = head is not None and getattr(adapted.config, "tie_word_embeddings", False)
    model = _merge_and_spill(adapted) if is_spilling() else adapted.merge_and_unload()
    if was_tied:
        _retie(model)
    return model


def _retie(model: PreTrainedModel) -> None:
    """Tie the head to the embeddings again if the merge has left them equal, and otherwise tell the config."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if embeddings.weight.equal(head.weight):
        head.weight = embeddings.weight
        model.config.tie_word_embeddings = True
    else:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _merge_and_spill(adapted: PeftModel) -> PreTrainedModel:
    """Merges in fp32 with one adapted layer in memory at a time. The tensors that `adapted` had are left unchanged."""
    layers = [module for module in adapted.modules() if isinstance(module, LoraLayer)]
    # Adapters of stacked experts wrap one another, and the outermost has all their weights.
    inner = {layer.base_layer for layer in layers}
    others = set(adapted.parameters())
    for layer in (layer for layer in layers if layer not in inner):
        for weight in layer.parameters():
            weight.data = weight.data.to(torch.float32, copy=True)
        for part in layer.modules():
            if isinstance(part, LoraLayer):
                part.merge()
        for weight in layer.parameters():  # the adapters too, which on stacked experts are large
            weight.data = spill(weight.data)
        others -= set(layer.parameters())
    for weight in others:  # peft may yet write the rows of new tokens into these
        weight.data = spill(weight.data.to(torch.float32, copy=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return adapted.merge_and_unload()
