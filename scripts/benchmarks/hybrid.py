"""A small random model of Qwen3.5's kind: three gated delta nets to each layer of attention."""

from pathlib import Path

import torch
from transformers import AutoTokenizer, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from benchmarks.jobs import SEED


def write_hybrid(tokenizer_name: str, folder: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=8,
        hidden_size=512,
        intermediate_size=1536,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(SEED)
    Qwen3_5ForCausalLM(config).save_pretrained(folder / "hybrid")
    tokenizer.save_pretrained(folder / "hybrid")
    return str(folder / "hybrid")
