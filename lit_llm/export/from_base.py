"""Adds to an export what its base has and training does not load: skipped tensors, and the processors' settings."""

import copy
import json
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from lit_llm import terminal
from lit_llm.model.loading import ModelSource
from lit_llm.model.weight_files import dequantized_format, tensor_files

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_UNTRAINED_SHARD = "model-untrained.safetensors"


def copy_processors(source: ModelSource, folder: Path) -> None:
    """Without them, a server cannot load a model that takes images or audio."""
    if source.config.get_text_config() is source.config and not source.config.sub_configs:
        return
    for name in _PROCESSOR_FILES:
        file = source.side_file(name)
        if file:
            shutil.copyfile(file, folder / name)


def restore_shipped_class(source: ModelSource, trained: PreTrainedConfig, folder: Path) -> None:
    """A run of 0.1.0 may have the text model alone. If that is saved under the base's names, the rest can join it."""
    if type(trained) is type(source.config) or source.folder is None or source.config_overrides:
        return
    has_base_names = tensor_files(source.folder).keys() <= {*tensor_files(folder), *source.unloaded_tensors()}
    if has_base_names and not dequantized_format(source.config):
        whole = copy.deepcopy(source.config)
        whole.text_config = AutoConfig.from_pretrained(folder)
        whole.text_config.architectures = None
        whole.tie_word_embeddings = whole.text_config.tie_word_embeddings
        whole.dtype = whole.text_config.dtype
        whole.save_pretrained(folder)
        copy_unloaded_tensors(source, folder)


def copy_unloaded_tensors(source: ModelSource, folder: Path) -> None:
    """With `config_overrides` they may be of layers that were cut on purpose, and so are left out."""
    is_same_class = json.loads((folder / CONFIG_NAME).read_bytes()).get("model_type") == source.config.model_type
    if source.folder is None or source.config_overrides or not is_same_class:
        return
    files = tensor_files(source.folder)
    names = sorted((set(source.unloaded_tensors()) & files.keys()) - tensor_files(folder).keys())
    if not names:
        return
    if dequantized_format(source.config):
        count = terminal.counted(len(names), "tensor")
        terminal.warn(f"the export lacks {count} of its quantised base that training does not load, such as {names[0]}")
        return
    tensors = {}
    for name in names:
        with safe_open(files[name], "pt") as file:
            tensors[name] = file.get_tensor(name)
    _add_tensors(tensors, folder)


def _add_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    single = folder / SAFE_WEIGHTS_NAME
    if single.is_file():
        rewritten = folder / _UNTRAINED_SHARD
        save_file(load_file(single) | tensors, rewritten, metadata={"format": "pt"})
        rewritten.replace(single)
        return
    save_file(tensors, folder / _UNTRAINED_SHARD, metadata={"format": "pt"})
    index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())
    index["weight_map"] |= dict.fromkeys(tensors, _UNTRAINED_SHARD)
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
