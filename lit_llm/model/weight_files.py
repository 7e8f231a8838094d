"""What a checkpoint's files hold that a model for training does not: quantised tensors, and tensors left unloaded."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lit_llm.compat.transformers import names_on_loading, skipped_tensor_patterns
from lit_llm.extras import require_package
from lit_llm.model.architecture import untrainable

BITSANDBYTES = "bitsandbytes"

# The methods that loading can undo, on any device. The last two need the package of that name.
_DEQUANTIZED = {
    "fp8": "FP8",
    "mxfp8": "MXFP8",
    "mxfp4": "MXFP4",
    "compressed-tensors": "compressed-tensors",
    BITSANDBYTES: BITSANDBYTES,
}


def quantization_of(config: PreTrainedConfig) -> dict[str, Any] | None:
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    return settings if isinstance(settings, dict | None) else settings.to_dict()


def quantization_method(config: PreTrainedConfig) -> str | None:
    settings = quantization_of(config)
    if not settings:
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # early files name no method
    return BITSANDBYTES if is_bitsandbytes else settings.get("quant_method", "an unknown method")


def dequantized_format(config: PreTrainedConfig) -> str | None:
    """The name of the checkpoint's quantised format, if that is undone: on loading, or at the latest for the export."""
    return _DEQUANTIZED.get(quantization_method(config) or "")


def require_trainable_weights(config: PreTrainedConfig) -> None:
    method = quantization_method(config)
    if method == BITSANDBYTES:
        require_package("bitsandbytes", config.name_or_path)
    if method == "compressed-tensors" and not find_spec("compressed_tensors"):
        raise untrainable(config, "to dequantise its weights, run pip install compressed-tensors")
    if method and method not in _DEQUANTIZED:
        advice = "start from the unquantised model, with LoRA's quantize if memory is short"
        raise untrainable(config, f"it is quantised by {method}, which is not dequantised for training; {advice}")


def drop_quantization(config: PreTrainedConfig) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def local_folder(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """The folder of a model that has been loaded, or None if it is no longer on this machine."""
    try:
        config = cached_file(name, CONFIG_NAME, revision=revision, cache_dir=cache_dir, local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(config).parent if config else None


def tensor_files(folder: Path) -> dict[str, Path]:
    """The file of each tensor of a checkpoint in safetensors."""
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as file:
            return dict.fromkeys(file.keys(), folder / SAFE_WEIGHTS_NAME)
    if (folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        files = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"]
        return {name: folder / file for name, file in files.items()}
    return {}


def unexpected_tensors(model: PreTrainedModel, reported: set[str], folder: Path | None) -> set[str]:
    """The `reported` tensors as the files name them. transformers reports them after it has renamed them."""
    renamed = names_on_loading(model, tensor_files(folder)) if folder and reported else {}
    return {name for name, new in renamed.items() if new in reported} | (reported - set(renamed.values()))


def skipped_tensors(model: PreTrainedModel, folder: Path | None) -> list[str]:
    """The checkpoint's tensors that transformers skips without a word, such as those for multi-token prediction."""
    patterns = skipped_tensor_patterns(model)
    if folder is None or not patterns:
        return []
    # A pattern can also match a tensor that is loaded, and a file may name that without the model's prefix.
    loaded = {form for name in model.state_dict() for form in (name, name.partition(".")[2])}
    matching = (name for name in tensor_files(folder) if any(re.search(pattern, name) for pattern in patterns))
    return sorted(name for name in matching if name not in loaded)
