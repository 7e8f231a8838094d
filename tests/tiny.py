"""Tiny random models with a tokenizer of one token a byte, and rows for them."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SYSTEM = "Answer in as few words as will do."

SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 12}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16, "attn_layer_indices": [1]}

FAST_FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": NO_DROPOUT,  # learned positions
    "gpt_neox": {},
    "phi": {},  # a bias in the head
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "qwen3_moe": GROUPED | EXPERTS | {"moe_intermediate_size": 16},
    "gpt_oss": WINDOWED | EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},  # sinks
    "bamba": MAMBA | {"num_key_value_heads": 2},  # a recurrent hybrid
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
}
PLAIN_FAMILIES = {
    "jamba": {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},  # Mamba-1
    "bloom": {},  # attention of its own, with ALiBi
}
FAMILIES = FAST_FAMILIES | PLAIN_FAMILIES


def tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)


def model(family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def saved(folder, family="llama", template=TEMPLATE, **settings):
    model(family, **settings).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def words(draw, most):
    return " ".join(draw.choices(["red", "sky", "is", "a", "river", "not", "seven", "why"], k=draw.randint(1, most)))


def chats(count, seed=0):
    """Rows of very different lengths, of one or two turns, most of them behind one system prompt."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        messages = [{"role": "system", "content": SYSTEM}] if number % 4 else []
        for _ in range(draw.randint(1, 2)):
            messages.append({"role": "user", "content": f"{words(draw, 4)} {number}"})
            messages.append({"role": "assistant", "content": words(draw, 8)})
        rows.append({"messages": messages})
    return rows


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def pairs(count, seed=0):
    """Whole conversations that part after a prompt. Some answers begin alike, and some go on for another turn."""
    draw = random.Random(seed)
    rows = []
    for number, chat in enumerate(chats(count, seed)):
        opening = "as far as I can tell, " * (number % 2)
        sides = {
            side: [{"role": "assistant", "content": f"{opening}{side} {words(draw, 6)}"}] for side in ("yes", "no")
        }
        if number % 3 == 0:
            sides["yes"] += [{"role": "user", "content": "and?"}, {"role": "assistant", "content": words(draw, 3)}]
        rows.append({"prompt": chat["messages"][:-1], "chosen": sides["yes"], "rejected": sides["no"]})
    return rows


def feedback(count, seed=0):
    """Chats whose last answer is labelled. Two rows of three are good."""
    return [
        {"prompt": chat["messages"][:-1], "completion": chat["messages"][-1:], "label": number % 3 != 1}
        for number, chat in enumerate(chats(count, seed))
    ]
