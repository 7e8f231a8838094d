import bitsandbytes as bnb
import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_llm import Full, LoRA, Rotation, SFTData, SFTModule
from lit_llm.model.quantized_tensor import QuantizedTensor
from lit_llm.tuning.quantized import quantized_parameter
from tests import plain, tiny
from tests.running import fit, trainer


def rounded(weight, kind):
    if kind == "int4":
        return bnb.functional.dequantize_4bit(
            *bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        )
    return bnb.functional.int8_vectorwise_dequant(*bnb.functional.int8_vectorwise_quant(weight.half())[:2])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_backward_pass_keeps_no_dequantised_weight(bits):
    weight = torch.nn.Parameter(torch.randn(64, 128))
    quantized = quantized_parameter(weight, bits, weight.device, keep_master=False)
    inputs = torch.randn(3, 128).requires_grad_()
    kept = []

    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(type(one).__name__) or one, lambda one: one):
        output = torch.nn.functional.linear(inputs, quantized)
    output.sum().backward()

    assert kept == ["QuantizedTensor"]
    torch.testing.assert_close(inputs.grad, rounded(weight.data, f"int{bits}").sum(0).expand(3, -1))


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_qlora_trains_on_the_rounded_base_and_saves_only_its_adapters(kind, llama, rows):
    base = AutoModelForCausalLM.from_pretrained(llama)
    for name, weight in base.named_parameters():
        if "_proj" in name:
            weight.data = rounded(weight.data, kind)
    module = SFTModule(llama, tuning=LoRA(quantize=kind), optimizer={"lr": 0.02})

    losses = fit(module, SFTData("chats.jsonl"), max_epochs=3)["train/loss"]
    module.trainer.save_checkpoint("last.ckpt")
    SFTModule.load_from_checkpoint("last.ckpt").export("out")

    assert losses[0] == pytest.approx(plain.sft_loss(base, rows).item(), abs=1e-5)
    assert losses[-1] < losses[0] - 0.05
    assert all("lora_" in name for name in torch.load("last.ckpt")["state_dict"])
    (figures,) = trainer().validate(module, datamodule=SFTData(val_sources="chats.jsonl"), verbose=False)
    assert figures["val/loss"] == pytest.approx(
        plain.sft_loss(AutoModelForCausalLM.from_pretrained("out"), rows).item(), abs=1e-5
    )


@pytest.mark.parametrize("tuning", [Full(), LoRA(r=128), Rotation(9000, 10)], ids=["full", "lora", "rotation"])
def test_adamw_8bit_keeps_8_bit_moments_and_stays_near_adamw(tuning, llama, rows):
    def run(name):
        module = SFTModule(llama, tuning=tuning, optimizer={"name": name, "lr": 3e-3})
        return module, fit(module, SFTData("chats.jsonl"), max_epochs=4)["train/loss"]

    (module, losses) = run("adamw_8bit")
    (_, expected) = run("adamw")

    assert torch.uint8 in {state["state1"].dtype for state in module.trainer.optimizers[0].state.values()}
    assert losses == pytest.approx(expected, abs=0.05 * (expected[0] - expected[-1]))


@pytest.mark.parametrize(
    "tuning", [LoRA(quantize="int4"), Rotation(9000, 1, quantize_inactive=True)], ids=["qlora", "rotation"]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bf16_file_trains_quantised_under_mixed_precision(device, tuning, rows):
    tiny.saved("model")
    tiny.model().bfloat16().save_pretrained("model")
    module = SFTModule("model", tuning=tuning, optimizer={"lr": 0.02})

    losses = fit(module, SFTData("chats.jsonl"), max_epochs=4, precision="bf16-mixed", accelerator=device, devices=1)[
        "train/loss"
    ]

    assert losses[0] == pytest.approx(plain.sft_loss(tiny.model(), rows).item(), rel=0.02)
    assert losses[-1] < losses[0] - 0.05
    assert {one.dtype for one in module.parameters() if one.requires_grad} == {torch.float32}


@pytest.mark.parametrize("tuning", [LoRA(quantize="int8"), Rotation(quantize_inactive=True)], ids=["qlora", "rotation"])
def test_experts_are_quantised_but_not_their_routers_or_biases(tuning, rows):
    module = SFTModule(tiny.saved("model", "gpt_oss"), tuning=tuning)
    fit(module, SFTData("chats.jsonl"))

    names = [name for name, weight in module.named_parameters() if isinstance(weight, QuantizedTensor)]
    assert any(name.endswith("gate_up_proj") for name in names)
    assert not any("router" in name or "bias" in name for name in names)


def test_masters_of_a_bf16_file_stay_in_their_folder_after_a_resume(rows):
    def run(**settings):
        module = SFTModule("model", tuning=Rotation(9000, 1, quantize_inactive=True, masters_folder="masters"))
        fit(module, SFTData("chats.jsonl", global_batch_size=2), **settings)
        return module

    tiny.saved("model")
    tiny.model().bfloat16().save_pretrained("model")
    run(max_steps=3).trainer.save_checkpoint("last.ckpt")

    masters = [
        one.quantized.master
        for one in run(max_steps=3, ckpt_path="last.ckpt").parameters()
        if type(one) is QuantizedTensor
    ]

    assert masters and all(master.untyped_storage().filename for master in masters)


def test_rotation_says_when_new_tokens_stay_untrained(llama, rows, capsys):
    fit(SFTModule(llama, tuning=Rotation(train_non_linear=False), added_tokens=["river"]), SFTData("chats.jsonl"))

    assert "1 new token stay untrained; set train_non_linear" in capsys.readouterr().err
