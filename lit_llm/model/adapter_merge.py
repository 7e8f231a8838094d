"""Merges the LoRA adapters of earlier stages into a model, and records which ones a new adapter stands on."""

import json
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError

import torch
import xxhash
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from transformers import PreTrainedModel

from lit_llm.errors import UserError, first_line, require
from lit_llm.model.projector import BESIDE_AN_ADAPTER, read_tensors
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.model.spilling import is_spilling, spill

_EARLIER = "earlier"  # within an adapter's folder, copies of those that must be merged before it: 1, 2, ...
_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


def check_adapter(folders: Sequence[str], place: int) -> None:
    folder = folders[place]
    hint = f"; did you mean {Path(folder) / 'adapter'}?" if (Path(folder) / "adapter").is_dir() else ""
    whole = (Path(folder) / _CONFIG).is_file() and _weights_file(folder)
    require(whole, f"adapters: {folder} is not a folder with {_CONFIG} and {_WEIGHTS[0]}{hint}")
    needed = sorted((Path(folder) / _EARLIER).glob("[0-9]*"), key=lambda path: int(path.name))
    if needed and list(map(_digest, needed)) != list(map(_digest, folders[:place])):
        listed = ", ".join(map(str, [*needed, folder]))
        raise UserError(f"adapters: {folder} was trained on top of other adapters; list them all: [{listed}]")


def merge_earlier_adapters(model: PreTrainedModel, folders: Sequence[str]) -> PreTrainedModel:
    for folder in folders:
        if (beside := Path(folder) / BESIDE_AN_ADAPTER).is_file():
            _load_others(model, beside)
        try:
            model = merge_lora(PeftModel.from_pretrained(model, folder, torch_device="cpu"))
        except (RuntimeError, ValueError, KeyError, UnpicklingError, SafetensorError) as error:
            base = json.loads((Path(folder) / _CONFIG).read_bytes()).get("base_model_name_or_path")
            raise UserError(f"adapters: {folder}, made for {base}, does not fit: {first_line(error)}") from error
        model.requires_grad_()
    return model


def _load_others(model: PreTrainedModel, file: Path) -> None:
    """Weights that were trained whole beside an adapter. A projector among them is read with the projector."""
    tensors = read_tensors(file).items()
    weights = {name.removeprefix("base_model.model."): one for name, one in tensors if PROJECTOR not in name}
    own = model.state_dict()
    unfit = [name for name, one in weights.items() if name not in own or own[name].shape != one.shape]
    require(not unfit, f"adapters: {file} has weights that do not fit the model, such as {''.join(unfit[:1])}")
    model.load_state_dict(weights, strict=False)


def merge_lora(adapted: PeftModel) -> PreTrainedModel:
    """The plain model that computes what `adapted` does, which is used up."""
    model = adapted.get_base_model()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(end, "lora_A") for end in ends):
        # Merging into one of two tied matrices would change the other too.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = type(head.weight)(head.weight.detach().clone())
    model = _merge_and_spill(adapted) if is_spilling() else adapted.merge_and_unload()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and getattr(model.config, "tie_word_embeddings", False):
        if embeddings.weight.equal(head.weight):
            head.weight = embeddings.weight
        else:
            model.config.tie_word_embeddings = False
    return model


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


def copy_earlier(folders: Sequence[str], adapter: Path) -> None:
    for number, folder in enumerate(folders, start=1):
        shutil.copytree(
            folder, adapter / _EARLIER / str(number), ignore=shutil.ignore_patterns(_EARLIER, "checkpoint*")
        )


def _weights_file(folder: str | Path) -> Path | None:
    return next((path for name in _WEIGHTS if (path := Path(folder) / name).is_file()), None)


def _digest(folder: str | Path) -> str | None:
    file = _weights_file(folder)
    return xxhash.xxh3_128_hexdigest(file.read_bytes()) if file else None
