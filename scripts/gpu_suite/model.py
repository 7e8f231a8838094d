"""Writes a model of SmolLM3-3B's shape with random weights: `python -m gpu_suite.model FOLDER KIND`.

KIND is `whole`, `config` for all but the weights, or `miniature`.
"""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, SmolLM3Config

from gpu_suite.workloads import WORDS

# Like Qwen3's, it writes the last answer differently from earlier ones. Each answer of a chat is thus a branch.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} "
    "{% if loop.last and message.role == 'assistant' %}latest {% endif %}"
    "{{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
MINIATURE = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}


def write_tokenizer(folder: Path) -> None:
    tokens = ["<end>", "<unk>", "system", "user", "assistant", "latest", *WORDS]
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)


def write_model(folder: Path, kind: str) -> None:
    write_tokenizer(folder)
    sizes = MINIATURE if kind == "miniature" else {}
    config = SmolLM3Config(bos_token_id=None, pad_token_id=None, eos_token_id=0, dtype=torch.bfloat16, **sizes)
    config.save_pretrained(folder)
    if kind != "config":
        torch.manual_seed(0)
        with torch.device("cuda" if kind == "whole" else "cpu"):  # a CPU takes far longer to draw 3B numbers
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), sys.argv[2])
