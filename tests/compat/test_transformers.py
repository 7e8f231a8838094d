import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

from lit_llm.compat.transformers import (
    as_in_files,
    attention_implementation,
    fp32_module_patterns,
    gemma_norm_method,
    misnamed_on_loading,
    optional_file,
    saved_weights,
    skipped_tensor_patterns,
)
from tests import families, tiny


def test_the_attention_implementation_is_the_one_that_was_last_set():
    model = tiny.model()

    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert attention_implementation(model) == name


def test_the_fp32_patterns_are_those_that_the_loader_applies(tmp_path, monkeypatch):
    model = tiny.model()
    assert not fp32_module_patterns(model)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules_strict", ["input_layernorm"])

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)

    assert set(fp32_module_patterns(loaded)) == {"input_layernorm"}
    assert loaded.model.layers[0].input_layernorm.weight.dtype == torch.float32


def test_gemmas_norm_method_holds_the_formula():
    norm = GemmaRMSNorm(4)
    x = torch.tensor([1.0, 2.0, 3.0, 4.0])

    assert gemma_norm_method(GemmaRMSNorm)(norm, x).equal(norm(x))


def test_weights_are_named_and_stacked_as_save_pretrained_writes_them():
    model = tiny.model("qwen3_moe", tie_word_embeddings=True)
    model.save_pretrained("saved")

    torch.testing.assert_close(as_in_files(model, saved_weights(model)), load_file("saved/model.safetensors"))


def test_an_optional_file_is_none_if_it_is_missing_or_the_hub_is_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "present.json").touch()

    assert optional_file(str(tmp_path), "present.json") == str(tmp_path / "present.json")
    assert optional_file(str(tmp_path), "absent.json") is None
    assert optional_file("some-one/not-cached", "absent.json") is None


def test_the_weights_for_multi_token_prediction_are_among_those_that_are_skipped():
    assert any("mtp" in pattern for pattern in skipped_tensor_patterns(families.model("Qwen3.5")))


def test_laguna_still_renames_its_shared_experts_twice():
    shared, attention = "model.layers.1.mlp.shared_experts.up_proj", "model.layers.1.self_attn.q_proj"

    assert misnamed_on_loading(families.model("Laguna"), [shared, attention]) == [shared]
