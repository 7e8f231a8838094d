"""Writes a model's tensors as its base's files name them, a shard at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from lit_llm.compat.transformers import as_in_files, fp32_module_patterns, saved_weights
from lit_llm.model.base_folder import Inventory
from lit_llm.model.spilling import spill
from lit_llm.model.weight_files import tensor_files

SHARD_BYTES = 4 * 10**9
_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def base_dtype(inventory: Inventory | None) -> str | None:
    """The dtype of most of the base's tensors, or failing that the one that its config names."""
    if inventory is None:
        return None
    floats = Counter(_FLOATS[dtype] for dtype in inventory.dtypes.values() if dtype in _FLOATS)
    named = inventory.config.get("dtype") or inventory.config.get("torch_dtype")
    if named not in _FLOATS.values():
        named = None
    if named and "quantization_config" in inventory.config:  # most floats are then scales
        return named
    return floats.most_common(1)[0][0] if floats else named


def file_tensors(
    model: PreTrainedModel, dtype: torch.dtype, base_dtypes: dict[str, str], each_as_in_base: bool
) -> Iterator[tuple[str, Tensor]]:
    """Converts and casts one layer at a time. `base_dtypes` also says how the base names its tensors."""
    weights = saved_weights(model)
    tied = {name: weight for name, weight in model.state_dict().items() if name not in weights}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    in_fp32 = fp32_module_patterns(model)

    def cast(name: str, weight: Tensor) -> Tensor:
        stays = name not in parameters or not weight.is_floating_point() or any(part in name for part in in_fp32)
        return weight.to("cpu") if stays or each_as_in_base else weight.to("cpu", dtype)

    for group in [*_by_layer(weights), tied]:
        for name, tensor in as_in_files(model, {name: cast(name, weight) for name, weight in group.items()}).items():
            name = _name_in_base(name, model.base_model_prefix, base_dtypes)
            if group is tied and name not in base_dtypes:
                continue
            if each_as_in_base and tensor.is_floating_point():
                own_dtype = _FLOATS.get(base_dtypes.get(name, ""))
                tensor = tensor.to(getattr(torch, own_dtype) if own_dtype else dtype)
            yield name, tensor.clone() if group is tied else tensor


def _by_layer(weights: dict[str, Tensor]) -> Iterable[dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        layer = re.match(r".*?\.\d+\.", name)
        groups.setdefault(layer[0] if layer else "", {})[name] = weight
    return groups.values()


def _name_in_base(name: str, prefix: str, base_dtypes: dict[str, str]) -> str:
    """GPT-2's files, among others, leave the model's prefix out."""
    short = name.removeprefix(f"{prefix}.")
    return short if name not in base_dtypes and short in base_dtypes else name


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Add `tensors` to those that `folder` has, and number and index all of its shards."""
    # In the order of their numbers, so that no shard takes the name of one that is yet to be renamed.
    files = dict(sorted(tensor_files(folder).items(), key=lambda item: item[1]))
    for number, shard in enumerate(_shards(tensors)):
        path = folder / f"shard-{number}"
        save_file(shard, path, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, path)
        shard.clear()

    paths = list(dict.fromkeys(files.values()))
    names = {path: f"model-{number:05}-of-{len(paths):05}.safetensors" for number, path in enumerate(paths, start=1)}
    if len(paths) == 1:
        paths[0].replace(folder / SAFE_WEIGHTS_NAME)
        return
    # A shard starts with the length of its header, and the rest is its tensors.
    total = sum(path.stat().st_size - 8 - _header_bytes(path) for path in paths)
    for path in paths:
        path.replace(folder / names[path])
    index = {"metadata": {"total_size": total}, "weight_map": {name: names[path] for name, path in files.items()}}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = spill(tensor.contiguous())
        size += tensor.nbytes
    if shard:
        yield shard


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")
