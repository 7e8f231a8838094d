"""Loads an export as its users do, with plain transformers."""

import json
from pathlib import Path
from typing import Literal

import torch
from transformers import AutoConfig, PreTrainedModel

from lit_llm.compat.bitsandbytes import silence_int8_cast_warning
from lit_llm.compat.transformers import optional_file
from lit_llm.errors import UserError, first_line, require
from lit_llm.extras import require_package
from lit_llm.model.architecture import auto_class
from lit_llm.model.spilling import spill_loaded_weights

# A model that was trained on bare text still has its base's chat template, so the tokenizer cannot tell the format.
PromptFormat = Literal["chat", "text"]
FORMAT_FILE = "prompt_format.json"


def load_model(
    source: str, device: torch.device, dtype: torch.dtype | None = None, trust_remote_code: bool = False
) -> PreTrainedModel:
    """The model in a folder or on the hub, by default in the dtype that it was saved in."""
    config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "bitsandbytes":
        require_package("bitsandbytes", f"the quantised model {source}")
        silence_int8_cast_warning()
    try:
        with spill_loaded_weights():
            model, loading_info = auto_class(config).from_pretrained(
                source,
                dtype=dtype or "auto",
                device_map={"": device},
                output_loading_info=True,
                trust_remote_code=trust_remote_code,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # damaged files fail in many ways
        raise UserError(f"cannot load the model {source}: {first_line(error)}") from error
    missing = sorted(loading_info["missing_keys"])
    require(not missing, f"{source} lacks weights, such as {', '.join(missing[:1])}")
    return model


def device_with_room(size: int, preferred: torch.device) -> torch.device:
    """`preferred` if it is a CUDA device with `size` bytes free, and otherwise the CPU."""
    if preferred.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(preferred)[0] > size:
            return preferred
    return torch.device("cpu")


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors*"))


def write_format(prompt_format: PromptFormat, folder: Path) -> None:
    (folder / FORMAT_FILE).write_text(json.dumps({"prompt_format": prompt_format}) + "\n", encoding="utf-8")


def read_format(source: str) -> PromptFormat | None:
    """How the model was prompted in training, if it is an export of ours."""
    file = optional_file(source, FORMAT_FILE)
    try:
        return json.loads(Path(file).read_bytes())["prompt_format"] if file else None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{file} is damaged; say how to prompt the model with --format") from None
