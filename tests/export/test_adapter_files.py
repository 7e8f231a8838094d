"""The exported adapter, loaded by plain peft on the plain base, is the trained model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3_5ForConditionalGeneration

from lit_llm import LoRA, SFTData, SFTModule, UserError
from lit_llm.export.adapter_files import base_revision
from lit_llm.model.loading import ModelSource
from tests import families, tiny
from tests.adapters import assert_same_logits, random_adapter
from tests.running import command, fit, matrix, rarely
from tests.strategies.runs import alone, line

RELEASED = Path(__file__).parents[1] / "fixtures/format-1-runs"
pytestmark = pytest.mark.usefixtures("rows")


def trained(base, folder, tuning=None, **settings):
    module = SFTModule(base, tuning=tuning or LoRA(), optimizer={"lr": 0.01}, **settings)
    fit(module, SFTData("chats.jsonl", global_batch_size=5))
    module.export_adapter(folder)
    return module


def with_adapter(base, folder):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, strict_adapter_check="error")


def started(base, adapters):
    return SFTModule(base, adapters=adapters).source.load(torch.float32, seed=0)[0]


def test_after_sft_and_dpo_the_adapter_alone_gives_the_merged_model_s_weights(llama, pairs):
    alone(line(llama, "sft", "lora"), "sft")
    alone(f"{line(llama, 'dpo', 'lora')} --model.adapters sft/adapter", "dpo")

    merged = with_adapter(llama, "dpo/adapter").merge_and_unload().state_dict()

    expected = AutoModelForCausalLM.from_pretrained("dpo/model").state_dict()
    torch.testing.assert_close(merged, expected, rtol=0, atol=1e-6)
    assert not Path("dpo/adapter/earlier").exists()
    assert "Reloaded and compared" in Path("dpo/adapter/README.md").read_text()


STAGES = {
    "other ranks and layers": ({"r": 3, "use_rslora": True, "target_modules": ["q_proj", "up_proj"]}, {"alpha": 5}),
    "dora, then plain": ({"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}),
    "plain, then dora": ({"target_modules": ["embed_tokens", "k_proj"]}, {"use_dora": True}),
    "dora twice": ({"use_dora": True, "target_modules": ["q_proj"]}, {"use_dora": True}),
    "embeddings twice": ({"target_modules": ["embed_tokens"]}, {"target_modules": ["embed_tokens", "q_proj"]}),
    "a saved layer, then adapted": ({"target_modules": ["q_proj"], "modules_to_save": ["up_proj", "norm"]}, {}),
    "an adapted head, then saved": ({"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}),
    "rows": ({"trainable_token_indices": [5, 257]}, {"peft_options": {"trainable_token_indices": [257, 258]}}),
    "rows, then an adapted head": ({"trainable_token_indices": [5, 257]}, {"target_modules": ["q_proj", "lm_head"]}),
    "biases": ({"bias": "all"}, {}),
}
USUAL = ("other ranks and layers", "dora, then plain", "rows", "rows, then an adapted head")


@pytest.mark.parametrize(
    ("kind", "tied"), matrix(STAGES, [True, False], usual=lambda kind, tied: tied and kind in USUAL)
)
def test_stages_of_any_kind_combine_exactly(kind, tied):
    first, second = STAGES[kind]
    base = tiny.saved("base", tie_word_embeddings=tied, attention_bias=True)
    random_adapter(AutoModelForCausalLM.from_pretrained(base), "first", **first)

    module = trained(base, "both", LoRA(**second), adapters="first")

    assert_same_logits(with_adapter(base, "both"), module.model)


@pytest.mark.parametrize("family", ["qwen3_moe", rarely("gpt_oss"), rarely("gpt2")])
@pytest.mark.slow
def test_so_do_stacked_experts_and_transposed_layers(family):
    base = tiny.saved("base", family)
    trained(base, "first", LoRA(r=2))

    module = trained(base, "both", adapters="first")

    assert_same_logits(with_adapter(base, "both"), module.model)
    assert json.loads(Path("both/adapter_config.json").read_text())["modules_to_save"] is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["DeepSeek-V3", "Qwen3.5", "Gemma 4 MoE", "Nemotron-H", "Llama 4"])
def test_so_do_today_s_families(family):
    base = families.saved("base", family)
    trained(base, "first", LoRA(r=2))

    module = trained(base, "both", adapters="first")

    shipped = families.shipped_class(family).from_pretrained(base)
    assert_same_logits(PeftModel.from_pretrained(shipped, "both", strict_adapter_check="error"), module.model, 2e-4)


@pytest.mark.slow
def test_tokens_that_two_stages_add_are_all_in_the_adapter():
    base = tiny.saved("base", vocab_size=260)
    trained(base, "first", added_tokens=["river"])
    module = trained(base, "both", adapters="first", added_tokens=["seven"])

    resized = AutoModelForCausalLM.from_pretrained(base)
    resized.resize_token_embeddings(262)

    assert_same_logits(PeftModel.from_pretrained(resized, "both"), module.model)


def test_a_stage_takes_effect_once_however_the_adapters_are_listed(llama, capsys):
    trained(llama, "one")
    trained(llama, "two", adapters="one")
    module = trained(llama, "three", adapters=["one", "two"])
    trained(llama, "branch", LoRA(r=2), adapters="one")

    for listed in (
        ["three"],
        ["one", "three"],
        ["one", "two", "three"],
        ["three/earlier/1", "three/earlier/2", "three"],
    ):
        assert_same_logits(started(llama, listed), module.model)
    assert "one is part of a later adapter" in capsys.readouterr().err
    for listed in (["two", "branch"], ["two", "one"]):
        with pytest.raises(UserError, match="hold the same earlier stage"):
            started(llama, listed)


def test_a_released_adapter_with_copies_of_earlier_ones_loads_and_is_combined(llama):
    first = random_adapter(AutoModelForCausalLM.from_pretrained(llama), "sft")
    second = random_adapter(first.merge_and_unload(), "dpo")
    shutil.copytree("sft", "dpo/earlier/1")

    for listed in (["sft", "dpo"], ["dpo/earlier/1", "dpo"]):
        assert_same_logits(started(llama, listed), second)
    with pytest.raises(UserError, match=r"list them all: \[dpo/earlier/1, dpo\]"):
        started(llama, ["dpo"])
    module = trained(llama, "all", adapters=["dpo/earlier/1", "dpo"])
    assert_same_logits(with_adapter(llama, "all"), module.model)
    assert_same_logits(started(llama, ["sft", "dpo", "all"]), module.model)


@pytest.mark.slow
def test_a_released_run_on_a_text_model_alone_exports_keys_of_the_shipped_class():
    base = str(RELEASED / "qwen3_5")
    for form in ("adapter --adapter", "merged"):
        assert command(f"export {RELEASED}/stopped/lora-qwen3_5 {form} --pretrained {base}") == 0

    shipped = Qwen3_5ForConditionalGeneration.from_pretrained(base)
    adapted = PeftModel.from_pretrained(shipped, "adapter", strict_adapter_check="error")

    assert all(".language_model." in key for key in load_file("adapter/adapter_model.safetensors"))
    assert_same_logits(adapted, AutoModelForCausalLM.from_pretrained("merged"))


def test_the_adapter_names_its_base_s_revision(llama):
    trained(llama, "adapter", revision="v2")

    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == "v2"
    assert "revision='v2'" in Path("adapter/README.md").read_text()


def test_with_no_revision_given_that_is_the_commit_in_the_cache(llama):
    commit = "5d" * 20
    shutil.copytree(llama, f"hub/models--me--tiny/snapshots/{commit}")
    Path("hub/models--me--tiny/refs").mkdir()
    Path("hub/models--me--tiny/refs/main").write_text(commit)

    assert base_revision(ModelSource("me/tiny", cache_dir="hub")) == commit
    assert base_revision(ModelSource(llama)) is None
