"""Adapters made with plain peft, and checkpoints quantised with plain transformers."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests import plain

BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16", "llm_int8_skip_modules": ["v_proj", "lm_head"]},
    "int8": {"load_in_8bit": True},
}


def random_adapter(model, folder, **options):
    """Save an adapter with random weights, as if trained, and give the model with it."""
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | options))
    for weight in adapted.parameters():
        weight.data += 0.03 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def quantised(base, folder, kind="nf4", auto_class=AutoModelForCausalLM):
    """Save `base` as bitsandbytes quantises it. Gives the plain model that those files stand for."""
    settings = BitsAndBytesConfig(**BITSANDBYTES[kind])
    auto_class.from_pretrained(base, quantization_config=settings, device_map={"": "cpu"}).save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return dequantised(folder, auto_class)


def dequantised(folder, auto_class=AutoModelForCausalLM):
    return auto_class.from_pretrained(folder, device_map={"": "cpu"}).dequantize().float()


def assert_same_logits(model, expected, atol=5e-5):
    torch.testing.assert_close(plain.logits(model), plain.logits(expected), rtol=0, atol=atol)
