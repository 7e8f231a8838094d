import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_llm import LoRA, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit


def in_order(**settings):
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False, **settings)


def outputs(model, rows):
    return [model(input_ids=plain.encode(row["messages"])[0][None], output_router_logits=True) for row in rows]


def balanced(model, rows):
    return plain.sft_loss(model, rows) + 0.5 * sum(output.aux_loss for output in outputs(model, rows)) / len(rows)


@pytest.mark.parametrize("split", [{}, {"share_prefixes": False, "micro_batch_tokens": 1}], ids=["shared", "apart"])
@pytest.mark.parametrize(
    "asked",
    [
        {"router_aux_loss": 0.5, "gradient_checkpointing": True},
        {"config_overrides": {"output_router_logits": True, "router_aux_loss_coef": 0.5}},
    ],
    ids=["setting", "config"],
)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_balancing_loss_is_transformers_own_over_each_sequence(family, asked, split, rows):
    folder = tiny.saved("model", family)
    module = SFTModule(folder, **asked, **SGD)
    expected = AutoModelForCausalLM.from_pretrained(folder)

    curves = fit(module, in_order(**split))

    assert_same_run(curves, module.model, plain.train(expected, rows, 4, loss_of=balanced), expected)


def test_expert_load_counts_a_shared_token_as_often_as_it_occurs(rows):
    folder = tiny.saved("model", "qwen3_moe")
    by_layer = zip(*(output.router_logits for output in outputs(tiny.model("qwen3_moe"), rows[:4])), strict=True)
    load = torch.stack(
        [torch.cat(logits).topk(2).indices.flatten().bincount(minlength=4).float() for logits in by_layer]
    )

    curves = fit(SFTModule(folder, router_aux_loss=0.01), in_order(), max_steps=1)

    assert curves["experts/most_load"] == pytest.approx([(load.amax(1) / load.mean(1)).mean().item()])
    assert curves["experts/least_load"] == pytest.approx([(load.amin(1) / load.mean(1)).mean().item()])


def test_lora_adapts_the_experts_with_grouped_products(rows):
    folder = tiny.saved("model", "qwen3_moe")
    module = SFTModule(folder, tuning=LoRA(), optimizer={"lr": 0.01})

    with torch.profiler.profile() as profile:
        fit(module, in_order(), max_steps=1)
    module.export("out")

    before, after = (AutoModelForCausalLM.from_pretrained(one).model.layers[0].mlp.experts for one in (folder, "out"))
    assert not before.gate_up_proj.equal(after.gate_up_proj) and not before.down_proj.equal(after.down_proj)
    assert any("grouped_mm" in event.key for event in profile.key_averages())


def test_a_dense_model_takes_no_balancing_loss(llama, rows):
    with pytest.raises(UserError, match="shows no routers"):
        fit(SFTModule(llama, router_aux_loss=0.1), in_order())
