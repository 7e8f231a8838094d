import pytest
import torch
from peft import PeftModel

from lit_llm import LoRA
from tests import families, plain
from tests.running import command


def adapted_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dropout": 0.1}, "peft cannot adapt them with dropout"),
        ({"use_dora": True}, "peft cannot adapt them with DoRA"),
        ({"exclude_modules": ["experts"]}, "the settings exclude them"),
    ],
)
def test_settings_that_leave_the_experts_out_say_so_and_give_an_adapter_that_peft_loads(settings, reason):
    tuning = LoRA(**settings, peft_options={"init_lora_weights": False})
    model = tuning.apply(families.model("DeepSeek-V3", num_hidden_layers=3), [])
    model.save_pretrained("adapter")

    base = families.model("DeepSeek-V3", num_hidden_layers=3)
    loaded = PeftModel.from_pretrained(base, "adapter", strict_adapter_check="error")

    assert f"not the routed experts ({reason})" in tuning.summary(model)
    assert not [name for name in adapted_names(model) if ".experts." in name]
    torch.testing.assert_close(plain.logits(loaded), plain.logits(model))


def test_each_projection_of_an_expert_gets_the_rank_and_the_scale_that_were_asked_for():
    model = LoRA(r=2, alpha=6).apply(families.model("Qwen3.5 MoE"), [])

    wrappers = [module for module in model.modules() if hasattr(module, "parameter_name")]

    found = {(one.parameter_name, one.r["default"], one.scaling["default"]) for one in wrappers}
    assert found == {("gate_up_proj", 4, 3.0), ("down_proj", 2, 3.0)}


def test_check_says_what_is_adapted_and_what_is_not(rows, capsys):
    folder = families.saved("model", "Nemotron-H")

    assert command(f"check --model.pretrained {folder} --model.tuning LoRA --data.sources chats.jsonl") == 0

    printed = " ".join(capsys.readouterr().out.split())
    assert "Adapted in_proj, up_proj, down_proj, q_proj, k_proj, v_proj, o_proj and the routed experts" in printed
    assert "not out_proj" in printed and "not the routers" in printed
