"""Checkpoints that bitsandbytes has quantised. The oracle is transformers' own dequantised model."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lit_llm import Full, LoRA, SFTData, SFTModule
from lit_llm.model.quantized_tensor import QuantizedTensor
from tests import families, plain, tiny
from tests.adapters import assert_same_logits, dequantised, quantised, random_adapter
from tests.export.runs import WIDE
from tests.running import command, fit, rarely
from tests.strategies.runs import alone, line

UP = "model.layers.0.mlp.up_proj.weight"
pytestmark = pytest.mark.usefixtures("rows")


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def quantised_weights(module):
    return [weight for weight in module.model.parameters() if isinstance(weight, QuantizedTensor)]


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
def test_lora_trains_on_the_files_own_values_and_both_exports_are_the_trained_model(kind, rows):
    expected = quantised(tiny.saved("base", **WIDE), "small", kind)
    module = SFTModule("small", tuning=LoRA(), optimizer={"lr": 0.02})

    losses = fit(module, SFTData("chats.jsonl"), max_epochs=2)["train/loss"]
    module.export("merged")
    module.export_adapter("adapter")

    assert losses[0] == pytest.approx(plain.sft_loss(expected, rows).item(), abs=1e-5) != losses[1]
    assert len(quantised_weights(module)) == (12 if kind == "fp4" else 14)
    assert module.settings.counts.quantized == sum(weight.numel() for weight in quantised_weights(module))
    assert_same_logits(loaded("merged"), module.model)
    assert_same_logits(PeftModel.from_pretrained(expected, "adapter"), module.model)
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert "quantization_config" not in Path("merged/config.json").read_text()


@pytest.mark.parametrize("kind", ["int4", rarely("int8")])
@pytest.mark.slow
def test_our_own_quantised_export_trains_resumes_and_exports(kind):
    first = SFTModule(tiny.saved("base", **WIDE))
    fit(first, SFTData("chats.jsonl"))
    first.export("small", quantize=kind, compare=False)
    run = f"{line('small', tuning='lora')} --trainer.accumulate_grad_batches 1"

    alone(run, "whole")
    alone(f"{run} --trainer.max_steps 2", "parts")
    alone(f"{run} --ckpt_path last", "parts")

    assert command(f"export parts again --quantize {kind}") == 0
    torch.testing.assert_close(loaded("parts/model").state_dict(), loaded("whole/model").state_dict(), rtol=0, atol=0)
    assert loaded("again").is_quantized


@pytest.mark.parametrize(
    "tuning", [Full(), LoRA(quantize="int8"), LoRA(use_dora=True, modules_to_save=["down_proj"])], ids=str
)
@pytest.mark.slow
def test_any_tuning_starts_from_the_weights_that_the_files_stand_for(tuning, rows, capsys):
    expected = quantised(tiny.saved("base", **WIDE), "small")
    module = SFTModule("small", tuning=tuning, optimizer={"lr": 0.01})

    (loss,) = fit(module, SFTData("chats.jsonl"))["train/loss"]
    module.export("out")

    is_requantised = getattr(tuning, "quantize", None)
    assert loss == pytest.approx(plain.sft_loss(expected, rows).item(), abs=0.01 if is_requantised else 1e-5)
    assert ("is dequantised" in capsys.readouterr().err) == (not getattr(tuning, "use_dora", False))


def test_an_earlier_adapter_is_not_rounded(rows):
    first = random_adapter(quantised(tiny.saved("base", **WIDE), "small"), "first")
    module = SFTModule("small", tuning=LoRA(), adapters="first", optimizer={"lr": 0.01})

    (loss,) = fit(module, SFTData("chats.jsonl"))["train/loss"]
    module.export_adapter("both")

    assert loss == pytest.approx(plain.sft_loss(first, rows).item(), abs=1e-5)
    assert_same_logits(PeftModel.from_pretrained(dequantised("small"), "both"), module.model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3.5", "Qwen3 MoE"])
def test_so_do_models_with_towers_and_experts(family, rows):
    auto_class = AutoModelForCausalLM if "MoE" in family else AutoModelForImageTextToText
    expected = quantised(families.saved("base", family), "small", auto_class=auto_class)
    module = SFTModule("small", tuning=LoRA(), optimizer={"lr": 0.01})

    (loss,) = fit(module, SFTData("chats.jsonl"))["train/loss"]
    module.export("merged")

    assert loss == pytest.approx(plain.sft_loss(expected, rows).item(), abs=1e-4)
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()


@pytest.mark.exhaustive
def test_so_do_transposed_layers(rows):
    base = tiny.saved("base", "gpt2", hidden_size=64)
    expected = quantised(base, "small", "int8")

    (loss,) = fit(SFTModule("small", tuning=LoRA()), SFTData("chats.jsonl"))["train/loss"]

    assert loss == pytest.approx(plain.sft_loss(expected, rows).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("start", "merge_into"), [("base --model.tuning.quantize int4", "original"), ("small", "base")], ids=str
)
@pytest.mark.slow
def test_the_adapter_can_be_merged_into_the_unquantised_base(start, merge_into, capsys):
    quantised(tiny.saved("base", **WIDE), "small")
    name, *settings = start.split()

    alone(f"{line(name, tuning='lora')} {' '.join(settings)} --export.merge_into {merge_into}", "run")
    assert command(f"export run again --merge_into {merge_into}") == command("export run rounded") == 0

    expected = PeftModel.from_pretrained(loaded("base"), "run/adapter").merge_and_unload().state_dict()
    for folder in ("run/model", "again"):
        torch.testing.assert_close(loaded(folder).state_dict(), expected, rtol=0, atol=1e-6)
    assert (loaded("rounded").get_parameter(UP) - expected[UP]).abs().max() > 0.01
    assert "The unquantised base changes the trained model" in capsys.readouterr().err
    assert "on the unquantised one" in Path("again/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("base --export.merge_into original", "is for LoRA on a quantised base"),
        ("small --export.merge_into original", "small holds no unquantised weights; set export.merge_into to"),
        ("small --export.merge_into small", "is quantised itself"),
        ("small --export.merge_into narrow", "has other layers"),
        ("small --trainer.strategy deepspeed_stage_3", "use ddp or fsdp"),
    ],
)
def test_check_refuses_what_would_fail_later(settings, message, check):
    quantised(tiny.saved("base", **WIDE), "small")
    tiny.saved("narrow")

    (problem,) = check(f"--data.sources chats.jsonl --model.tuning LoRA --model.pretrained {settings}")["problems"]

    assert message in problem


@pytest.mark.slow
def test_another_model_of_the_same_shape_is_not_taken_for_the_original(capsys):
    quantised(tiny.saved("base", **WIDE), "small")
    alone(f"{line('small', tuning='lora')} --trainer.max_steps 1 --export.model false", "run")

    assert command(f"export run out --merge_into {tiny.saved('other', seed=1, **WIDE)}") == 1
    assert "is not a quantised other" in capsys.readouterr().err
