"""Merges LoRA adapters into a model: those of earlier runs when it is loaded, and a trained one for the export."""

import json
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError

import torch
import xxhash
from peft import PeftModel, load_peft_weights
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from transformers import PreTrainedModel

from lit_llm.errors import UserError, first_line, require
from lit_llm.model.architecture import text_only_view
from lit_llm.model.projector import BESIDE_AN_ADAPTER, read_tensors
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.model.spilling import is_spilling, spill

_EARLIER = "earlier"  # an adapter's subfolder with copies of the adapters to merge before it: 1, 2, ...
_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def merge_earlier_adapters(model: PreTrainedModel, folders: Sequence[str]) -> PreTrainedModel:
    """Merge the adapters that earlier runs saved in `folders`, in order. The result is fully trainable."""
    for folder in folders:
        if (Path(folder) / BESIDE_AN_ADAPTER).is_file():
            _load_full_weights(model, Path(folder) / BESIDE_AN_ADAPTER)
        try:
            model = _merge_saved(model, folder)
        except (RuntimeError, ValueError, KeyError, UnpicklingError, SafetensorError) as error:
            base = json.loads((Path(folder) / _CONFIG).read_bytes()).get("base_model_name_or_path")
            raise UserError(f"adapters: {folder}, made for {base}, does not fit: {first_line(error)}") from error
        model.requires_grad_()
    return model


def _merge_saved(model: PreTrainedModel, folder: str) -> PreTrainedModel:
    view = text_only_view(model)
    if view is None or not _is_for_view(folder, model, view):
        return merge_lora(_with_adapter(model, folder))
    merged = merge_lora(_with_adapter(view, folder))
    model.set_output_embeddings(merged.get_output_embeddings())
    _retie(model)
    return model


def _is_for_view(folder: str, model: PreTrainedModel, view: PreTrainedModel) -> bool:
    """Whether the adapter was made for the class that has the text model alone, whose keys are shorter."""
    prefix = next(name for name, part in model.named_modules() if part is view.base_model)
    return not any(f".{prefix}." in key for key in load_peft_weights(folder, device="cpu"))


def _with_adapter(model: PreTrainedModel, folder: str) -> PeftModel:
    """peft only warns of weights that fit no layer, and would leave them out."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*unexpected adapter keys")
        try:
            return PeftModel.from_pretrained(model, folder, torch_device="cpu")
        except UserWarning as warning:
            key = str(warning).partition("unexpected adapter keys: ['")[2].partition("'")[0]
            raise ValueError(f"it has weights for layers that the model lacks, such as {key}") from None


def _load_full_weights(model: PreTrainedModel, file: Path) -> None:
    """Load the weights that were trained in full beside an adapter. The projector's are loaded with the projector."""
    tensors = read_tensors(file).items()
    weights = {name.removeprefix("base_model.model."): one for name, one in tensors if PROJECTOR not in name}
    own = model.state_dict()
    unfit = [name for name, one in weights.items() if name not in own or own[name].shape != one.shape]
    require(not unfit, f"adapters: {file} has weights that do not fit the model, such as {''.join(unfit[:1])}")
    model.load_state_dict(weights, strict=False)


def merge_lora(adapted: PeftModel) -> PreTrainedModel:
    """A plain model that computes the same as `adapted`. The merge is in place, so `adapted` cannot be used again."""
    embeddings = adapted.get_input_embeddings()
    head = adapted.get_output_embeddings()
    if hasattr(embeddings, "lora_A") or hasattr(head, "lora_A"):
        # Untie them, since merging into one of two tied matrices would change the other too.
        head = getattr(head, "base_layer", head)
        head.weight = type(head.weight)(head.weight.detach().clone())
    model = _merge_and_spill(adapted) if is_spilling() else adapted.merge_and_unload()
    _retie(model)
    return model


def _retie(model: PreTrainedModel) -> None:
    """Tie the head to the embeddings again if the merge has left them equal, and otherwise tell the config."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is not None and getattr(model.config, "tie_word_embeddings", False):
        if embeddings.weight.equal(head.weight):
            head.weight = embeddings.weight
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
        for weight in layer.get_base_layer().parameters():
            weight.data = spill(weight.data)
        others -= set(layer.parameters())
    for weight in others:  # peft may yet write the rows of new tokens into these
        weight.data = spill(weight.data.to(torch.float32, copy=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        return adapted.merge_and_unload()


def check_adapter(folders: Sequence[str], index: int) -> None:
    """Require that `folders[index]` holds an adapter, and follows the adapters that it was trained on top of."""
    folder = folders[index]
    hint = f"; did you mean {Path(folder) / 'adapter'}?" if (Path(folder) / "adapter").is_dir() else ""
    require(is_adapter(folder), f"adapters: {folder} is not a folder with {_CONFIG} and {_WEIGHTS[0]}{hint}")
    needed = adapters_before(folder)
    if needed and list(map(_digest, needed)) != list(map(_digest, folders[:index])):
        listed = ", ".join([*needed, str(folder)])
        raise UserError(f"adapters: {folder} was trained on top of other adapters; list them all: [{listed}]")


def is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / _CONFIG).is_file() and _weights_file(folder) is not None


def adapters_before(folder: str | Path) -> list[str]:
    """The copies in `folder` of the adapters that it was trained on top of, in order."""
    return [str(copy) for copy in sorted((Path(folder) / _EARLIER).glob("[0-9]*"), key=lambda path: int(path.name))]


def copy_earlier_adapters(folders: Sequence[str], adapter: Path) -> None:
    ignore = shutil.ignore_patterns(_EARLIER, "checkpoint*")
    for number, folder in enumerate(folders, start=1):
        shutil.copytree(folder, adapter / _EARLIER / str(number), ignore=ignore)


def _weights_file(folder: str | Path) -> Path | None:
    return next(filter(Path.is_file, (Path(folder) / name for name in _WEIGHTS)), None)


def _digest(folder: str | Path) -> str | None:
    file = _weights_file(folder)
    return xxhash.xxh3_128_hexdigest(file.read_bytes()) if file else None
