"""Write a folder with a published model's shape and no weights, and rows for it, so that a recipe can be forecast.

    python scripts/shapes.py shapes
    lit-llm check --gpu H100 --config configs/qwen3.5-9b-h100.yaml --model.pretrained shapes/qwen3.5-9b \\
        --model.tokenizer shapes/tokenizer --data.sources shapes/rows.jsonl

With access to the hub, `check` reads the real config, and this script is not needed.
"""

import json
import random
import sys
from pathlib import Path

from gpu_suite.model import write_tokenizer
from gpu_suite.workloads import WORDS
from transformers import (
    Gemma4Config,
    GPTNeoXConfig,
    GptOssConfig,
    LlamaConfig,
    PreTrainedConfig,
    Qwen3_5Config,
    SmolLM3Config,
)

GEMMA_E4B = {
    "num_hidden_layers": 42,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "final_logit_softcapping": 30.0,
}
LLAMA_70B = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
PYTHIA_12B = {
    "num_hidden_layers": 36,
    "hidden_size": 5120,
    "intermediate_size": 20480,
    "num_attention_heads": 40,
    "vocab_size": 50688,
}
ROWS = 1024
WORDS_BY_ROLE = {"user": (100, 500), "assistant": (200, 1000)}


def configs() -> dict[str, PreTrainedConfig]:
    """Each differs from transformers' default for its family only as written here."""
    return {
        "smollm3": SmolLM3Config(bos_token_id=None, pad_token_id=None, eos_token_id=0),
        "qwen3.5-9b": Qwen3_5Config(text_config={"eos_token_id": 0}, vision_config={"out_hidden_size": 4096}),
        "gemma4-e4b": Gemma4Config(text_config=GEMMA_E4B | {"eos_token_id": 0}, vision_config={}, audio_config={}),
        "gpt-oss-20b": GptOssConfig(num_hidden_layers=24, num_local_experts=32, eos_token_id=0),
        "pythia-12b": GPTNeoXConfig(**PYTHIA_12B, eos_token_id=0),
        "llama-70b": LlamaConfig(**LLAMA_70B, eos_token_id=0),
    }


def write_shapes(folder: Path) -> None:
    for name, config in configs().items():
        config.save_pretrained(folder / name)
    write_tokenizer(folder / "tokenizer")
    draw = random.Random(0)
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(ROWS):
            texts = {role: draw.choices(WORDS, k=draw.randint(*sizes)) for role, sizes in WORDS_BY_ROLE.items()}
            messages = [{"role": role, "content": " ".join(words)} for role, words in texts.items()]
            file.write(json.dumps({"messages": messages}) + "\n")


if __name__ == "__main__":
    write_shapes(Path(sys.argv[1]))
