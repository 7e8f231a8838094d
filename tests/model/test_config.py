"""`config_overrides` and `random_init`."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lit_llm import SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import fit

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "rope_theta": 500.0}


def config(family, overrides, **settings):
    AutoConfig.for_model(family, **settings).save_pretrained("model")
    return SFTModule("model", config_overrides=overrides).source.config


def started(folder, **settings):
    """The model as a run has it before its first step."""
    module = SFTModule(folder, **settings)
    fit(module, SFTData("chats.jsonl"), max_steps=0)
    return module


def test_rotary_scaling_reaches_the_loss_and_the_export(llama, rows):
    expected = tiny.model(rope_parameters=LINEAR | {"rope_theta": 1e4})
    module = SFTModule(llama, config_overrides={"rope_scaling": LINEAR}, optimizer={"lr": 0})

    curves = fit(module, SFTData("chats.jsonl"))

    assert curves["train/loss"] == pytest.approx([plain.sft_loss(expected, rows).item()], abs=1e-5)
    module.export("out")
    torch.testing.assert_close(plain.logits(AutoModelForCausalLM.from_pretrained("out")), plain.logits(expected))
    assert not torch.allclose(plain.logits(tiny.model()), plain.logits(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 9.0}, YARN | {"rope_theta": 9.0}),
        ({"rope_parameters": {"factor": 8.0}}, YARN | {"factor": 8.0}),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, LINEAR | {"rope_theta": 500.0}),
        ({"rope_theta": 9.0, "rope_scaling": LINEAR}, LINEAR | {"rope_theta": 9.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
    ],
)
def test_rotary_settings_are_merged_in_any_spelling_and_another_type_starts_afresh(overrides, expected):
    assert config("llama", overrides, rope_parameters=dict(YARN)).rope_parameters == expected


def test_rotary_settings_by_layer_type_are_changed_by_layer_type():
    before = AutoConfig.for_model("gemma3_text").rope_parameters

    after = config("gemma3_text", {"rope_scaling": {"full_attention": LINEAR}}).rope_parameters

    assert after == before | {"full_attention": before["full_attention"] | LINEAR}


def test_a_config_inside_another_is_changed_like_any_other():
    changed = config("gemma3", {"text_config": {"num_hidden_layers": 3}})

    assert changed.text_config.layer_types == ["sliding_attention"] * 3
    assert changed.text_config.hidden_size == AutoConfig.for_model("gemma3").text_config.hidden_size


@pytest.mark.parametrize("layers", [1, 5])
def test_lists_with_an_entry_for_each_layer_follow_the_number_of_layers(layers):
    kinds = config("gemma2", {"num_hidden_layers": layers}, num_hidden_layers=2).layer_types

    assert kinds == (["sliding_attention", "full_attention"] * 3)[:layers]


def test_a_setting_goes_by_its_common_name_too():
    assert config("gpt2", {"num_hidden_layers": 3}).n_layer == 3


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("llama", {"hiden_size": 8}, 'no setting "hiden_size"; did you mean "hidden_size"'),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("gemma2", {"num_hidden_layers": "two"}, "num_hidden_layers"),
        ("llama", {"rope_scaling": 2}, "rope_scaling takes settings"),
        ("llama", {"rope_scaling": {"rope_type": "yarm", "factor": 2.0}}, 'no rope_type "yarm"'),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "factor has no effect without a rope_type"),
        ("gpt2", {"rope_scaling": LINEAR}, 'no setting "rope_scaling"'),
        ("gemma3_text", {"rope_scaling": LINEAR}, "for each layer type"),
        ("gemma3_text", {"rope_theta": 9.0}, "for each layer type"),
        ("gemma3", {"num_hidden_layers": 3}, "put it under text_config"),
        ("gemma3", {"text_config": {"hiden_size": 8}}, 'no setting "hiden_size"'),
    ],
)
def test_an_override_that_would_fail_or_do_nothing_is_refused(family, overrides, cause):
    with pytest.raises(UserError, match=f"config_overrides: .*{cause}"):
        config(family, overrides)


def test_a_shape_that_the_weights_do_not_have_needs_random_init(llama, rows):
    wider = {"config_overrides": {"intermediate_size": 64}}

    with pytest.raises(UserError, match="random_init"):
        started(llama, **wider)
    assert started(llama, random_init=True, **wider).model.model.layers[0].mlp.up_proj.out_features == 64


def test_random_init_needs_no_weights_and_follows_the_seed_alone(rows, monkeypatch):
    tiny.model().config.save_pretrained("bare")
    tiny.tokenizer().save_pretrained("bare")
    first, again = (plain.logits(started("bare", random_init=True).model) for _ in range(2))

    monkeypatch.setenv("PL_GLOBAL_SEED", "1")

    assert again.equal(first)
    assert not torch.allclose(plain.logits(started("bare", random_init=True).model), first, atol=1e-3)
