"""Quantised checkpoints. Each is written here from its format's definition, beside the weights that it stands for."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_llm import LoRA, SFTData, SFTModule
from tests import families, plain, tiny
from tests.running import fit, rarely

BLOCK = 8
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_fp8(name, weight):
    if not re.search(r"(self_attn|mlp).*_proj\.weight$", name) or "visual" in name:
        return weight, {name: weight}
    scales = 0.01 + 0.01 * torch.rand(len(weight) // BLOCK, weight.shape[1] // BLOCK)
    by_element = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    values = (weight / by_element).to(torch.float8_e4m3fn)
    return values.float() * by_element, {name: values, f"{name}_scale_inv": scales}


def in_fp8_by_row(name, weight):
    if not name.endswith("_proj.weight"):
        return weight, {name: weight}
    scales = 0.01 + 0.01 * torch.rand(len(weight), 1)
    values = (weight / scales).to(torch.float8_e4m3fn)
    return values.float() * scales, {name: values, f"{name}_scale": scales}


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return weight, {name: weight}
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    values = (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    return values, {f"{name}_blocks": blocks, f"{name}_scales": (exponents + 127).byte()}


BY_ROW = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}}
COMPRESSED = {"format": "float-quantized", "quantization_status": "compressed", "config_groups": {"all": BY_ROW}}
FORMATS = {
    "compressed": (in_fp8_by_row, {"quant_method": "compressed-tensors", "ignore": ["lm_head"], **COMPRESSED}),
    "fp8": (in_fp8, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK], "activation_scheme": "dynamic"}),
    "mxfp4": (in_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
}


def mark_as_quantised(folder, settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("fp8", "Qwen3 MoE"),
        rarely("fp8", "Qwen3.5"),
        rarely("fp8", "Ministral 3"),
        ("mxfp4", "gpt-oss"),
        rarely("compressed", "Llama"),
    ],
)
def test_a_quantised_checkpoint_trains_and_exports_as_the_weights_that_it_stands_for(method, family, rows, monkeypatch):
    if method == "compressed":
        pytest.importorskip("compressed_tensors")
    quantize, settings = FORMATS[method]
    for folder in ("quantised", "plain"):
        families.saved(folder, family, intermediate_size=32)
    both = {name: quantize(name, one.clone()) for name, one in load_file("plain/model.safetensors").items()}
    save_file({name: values for name, (values, _) in both.items()}, "plain/model.safetensors")
    save_file({name: one for _, files in both.values() for name, one in files.items()}, "quantised/model.safetensors")
    mark_as_quantised("quantised", settings)
    module = SFTModule("quantised", tuning=LoRA(), optimizer={"lr": 0})
    with monkeypatch.context() as on_an_h100:  # where transformers would keep the weights quantised
        on_an_h100.setattr("torch.cuda.is_available", lambda: True)
        on_an_h100.setattr("torch.cuda.get_device_capability", lambda *_: (9, 0))
        loaded = module.source._weights(torch.float32, lazily=False)

    (loss,) = fit(module, SFTData("chats.jsonl"))["train/loss"]
    module.export("out")
    module.export_adapter("adapter")

    expected = families.shipped_class(family).from_pretrained("plain")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
    assert loss == pytest.approx(plain.sft_loss(expected, rows).item(), abs=2e-5)
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("plain/model.safetensors"))
    assert "quantization_config" not in Path("out/config.json").read_text()


@pytest.mark.parametrize("method", ["gptq", "modelopt"])
def test_another_quantised_format_is_refused_by_check(method, rows, check):
    mark_as_quantised(tiny.saved("model"), {"quant_method": method})

    (problem,) = check("--model.pretrained model --data.sources chats.jsonl")["problems"]

    assert f"model (LlamaForCausalLM) cannot be trained: it is quantised by {method}" in problem
