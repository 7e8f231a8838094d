"""Tiny models in the shape in which transformers 4 published them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 16}
ROPES = {
    "llama": {"rope_theta": 500000.0, "rope_scaling": LLAMA_3},
    "qwen3": {"rope_theta": 1000000.0, "rope_scaling": None},
}


def read(path):
    return json.loads(Path(path).read_text())


def write(path, values):
    Path(path).write_text(json.dumps(values, indent=1))


def saved(folder, family="llama"):
    """In bf16 but for one norm, with an unloaded tensor, a licence, and an invalid generation config."""
    config = tiny.AutoConfig.for_model(family, **tiny.SIZES | tiny.GROUPED)
    torch.manual_seed(0)
    tiny.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    folder = Path(folder)

    tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    tensors |= {"model.norm.weight": tensors["model.norm.weight"].float(), "mtp.fc.weight": torch.rand(4, 4)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    values = {key: one for key, one in read(folder / "config.json").items() if key not in ("rope_parameters", "dtype")}
    write(
        folder / "config.json", values | ROPES[family] | {"torch_dtype": "bfloat16", "transformers_version": "4.51.0"}
    )
    write(folder / "generation_config.json", {"eos_token_id": 256, "temperature": 0.9, "max_length": 99})

    (folder / "chat_template.jinja").unlink()
    added = {str(token.pop("id")): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.TEMPLATE, "eos_token": "<|end|>"}
    write(folder / "tokenizer_config.json", settings | {"added_tokens_decoder": added})
    write(folder / "special_tokens_map.json", {"eos_token": "<|end|>"})
    (folder / "LICENSE").write_text("Use it kindly.")
    (folder / "README.md").write_text("The base's own card.")
    (folder / "notes.jsonl").write_text("{}")
    return str(folder)
