"""Turns a saved model into an int8 or int4 one, with bitsandbytes."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, BitsAndBytesConfig, PreTrainedModel

from lit_llm import terminal
from lit_llm.export.configs import read_json, write_json
from lit_llm.export.options import Quantization
from lit_llm.inference.loading import device_with_room, weight_files
from lit_llm.model.architecture import auto_class


def quantize(folder: Path, kind: Quantization, dtype: torch.dtype, device: torch.device, trust_code: bool) -> None:
    """Replace the weights and config in `folder`. They stay as they are if quantising or saving fails."""
    if kind == "int8":
        settings = BitsAndBytesConfig(load_in_8bit=True)
    else:
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    unquantized = weight_files(folder)
    model = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=trust_code)).from_pretrained(
        folder,
        quantization_config=settings,
        dtype=dtype,
        device_map={"": device_with_room(sum(file.stat().st_size for file in unquantized), device)},
        trust_remote_code=trust_code,
    )
    share = _quantized_share(model)
    if share < 0.5:
        terminal.warn(
            f"only {share:.0%} of the weights outside the embeddings are quantised: "
            "bitsandbytes takes linear layers, and not fused experts"
        )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model.save_pretrained(scratch)
        for file in unquantized:
            file.unlink()
        for file in weight_files(Path(scratch)):
            file.replace(folder / file.name)
        added = {"quantization_config": read_json(Path(scratch, "config.json"))["quantization_config"]}
    write_json(read_json(folder / "config.json") | added, folder / "config.json")


def _quantized_share(model: PreTrainedModel) -> float:
    embeddings = {id(module.weight) for module in (model.get_input_embeddings(), model.get_output_embeddings())}
    inner = [weight for weight in model.parameters() if id(weight) not in embeddings]
    floats = sum(weight.numel() for weight in inner if weight.is_floating_point())
    per_byte = 2 if getattr(model, "is_loaded_in_4bit", False) else 1
    quantized = per_byte * sum(weight.numel() for weight in inner if not weight.is_floating_point())
    return quantized / (quantized + floats)
