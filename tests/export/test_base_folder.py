"""An export is its base's own folder, with the trained tensors and the changed settings put in."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lit_llm import LoRA, UserError
from lit_llm.export import exporting, weights
from lit_llm.export.exporting import export_model
from lit_llm.export.options import ExportOptions
from tests import families, plain, tiny
from tests.export import published
from tests.export.published import read
from tests.export.runs import WIDE, reloaded_logits, train
from tests.running import command

pytestmark = pytest.mark.usefixtures("rows")

FIT = "fit --model.pretrained base --data.sources chats.jsonl --trainer.default_root_dir run"
UNCHANGED = ["LICENSE", "config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]
RELEASED = Path(__file__).parents[1] / "fixtures/format-1-runs"


def files(folder):
    return {name: Path(folder, name).read_bytes() for name in UNCHANGED}


def dtypes(folder):
    return {name: one.dtype for name, one in load_file(f"{folder}/model.safetensors").items()}


@pytest.mark.parametrize("tuning", ["Full", "LoRA"])
def test_what_training_did_not_change_stays_as_published(tuning, capsys):
    published.write(f"{published.saved('base')}/hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    save_file({"head": torch.ones(1)}, "base/draft.safetensors")

    assert command(f"{FIT} --model.tuning {tuning} --export.dtype base") == 0

    assert files("run/model") == files("base")
    assert dtypes("run/model") == dtypes("base")
    unloaded = load_file("run/model/model.safetensors")["mtp.fc.weight"]
    assert unloaded.equal(load_file("base/model.safetensors")["mtp.fc.weight"])
    assert not Path("run/model/notes.jsonl").exists()
    assert not Path("run/model/hf_quant_config.json").exists()
    assert "vllm serve ." in Path("run/model/README.md").read_text()
    GenerationConfig.from_pretrained("run/model").validate(strict=True)
    assert read("run/model/generation_config.json")["max_length"] == 99
    said = capsys.readouterr().err
    assert "leaves out temperature" in said and "leaves out draft.safetensors" in said


def test_changed_settings_are_put_in_in_the_base_s_own_form():
    template = "> " + tiny.TEMPLATE
    run = train(
        published.saved("base", "qwen3"),
        config_overrides={"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        added_tokens=[f"<w{number}>" for number in range(6)],
        special_tokens={"pad_token": "<pad>"},
        data={"chat_template": template},
    )

    export_model(run.policy, "out")

    scaling = {"rope_type": "linear", "factor": 2.0}
    changes = {"rope_scaling": scaling, "vocab_size": 267, "torch_dtype": "float32"}
    assert read("out/config.json") == read("base/config.json") | changes
    settings = read("out/tokenizer_config.json")
    assert settings.keys() == read("base/tokenizer_config.json").keys() | {"pad_token"}
    assert (settings["chat_template"], settings["added_tokens_decoder"]["266"]["content"]) == (template, "<w5>")
    assert AutoTokenizer.from_pretrained("out")("<w0><pad>")["input_ids"] == [261, 260]


def test_a_run_folder_keeps_the_extras_and_a_checkpoint_alone_names_them(capsys):
    published.saved("base")
    assert command(f"{FIT} --export.model false") == 0
    shutil.move("base", "gone")
    shutil.copy("run/checkpoints/last.ckpt", "alone.ckpt")

    assert command("export run whole --dtype base") == 0
    assert "cannot take over" not in capsys.readouterr().err
    assert command("export alone.ckpt bare --dtype base") == 0

    assert files("whole") == files("gone") and dtypes("whole") == dtypes("gone")
    said = capsys.readouterr().err
    assert "cannot take over its LICENSE" in said and "mtp.fc.weight" in said
    assert read("bare/config.json") == read("gone/config.json")
    assert reloaded_logits("bare").equal(reloaded_logits("whole"))


def test_a_base_that_has_been_replaced_since_is_not_taken_for_the_run_s():
    published.saved("base")
    assert command(FIT) == 0
    shutil.rmtree("base")
    tiny.saved("base", rms_norm_eps=0.5)

    assert command("export run again") == 0

    assert files("again") == files("run/model")


def test_experts_are_written_a_shard_at_a_time_under_the_base_s_names(monkeypatch):
    run = train(tiny.saved("base", "qwen3_moe"), settings={"max_steps": 1})
    monkeypatch.setattr(weights, "SHARD_BYTES", 40_000)

    export_model(run.policy, "out")

    index = read("out/model.safetensors.index.json")
    shards = {path.name: load_file(path) for path in Path("out").glob("*.safetensors")}
    assert len(shards) > 3
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    assert index["weight_map"].keys() == load_file("base/model.safetensors").keys()
    assert index["metadata"]["total_size"] == sum(one.nbytes for shard in shards.values() for one in shard.values())
    torch.testing.assert_close(reloaded_logits("out"), plain.logits(run.module.model))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_base_without_the_prefix_or_with_its_tied_head_stored_keeps_its_names(family):
    file = f"{tiny.saved('base', family)}/model.safetensors"
    tensors = {name.removeprefix("transformer."): one.clone() for name, one in load_file(file).items()}
    if family == "llama":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, file)
    run = train("base", settings={"max_steps": 1})

    export_model(run.policy, "out")

    assert load_file("out/model.safetensors").keys() == tensors.keys()
    torch.testing.assert_close(reloaded_logits("out"), plain.logits(run.module.model))


def test_a_lost_tensor_fails_the_check_and_the_earlier_export_stays(monkeypatch):
    run = train(published.saved("base"), settings={"max_steps": 1})
    export_model(run.policy, "out", ExportOptions(dtype="base"))
    monkeypatch.setattr(exporting, "unloaded_tensors", lambda *_: iter(()))

    with pytest.raises(UserError, match=r"out-flawed is written, but .* lacks tensors of the base: mtp\.fc\.weight"):
        export_model(run.policy, "out", overwrite=True)

    assert dtypes("out") == dtypes("base")
    assert "This is not the trained model" in Path("out-flawed/README.md").read_text()


def test_a_released_run_of_a_text_model_exports_as_the_shipped_class():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)

    assert command("export stopped/lora-qwen3_5 out") == 0

    assert read("out/config.json") == read("qwen3_5/config.json")
    base = load_file("qwen3_5/model.safetensors")
    exported = load_file("out/model.safetensors")
    assert exported.keys() == base.keys()
    assert all(exported[name].equal(base[name]) for name in base if "visual" in name)
    trained = dict(AutoModelForCausalLM.from_pretrained("out").named_parameters())
    torch.testing.assert_close(trained, load_file("expected/lora-qwen3_5.stopped.safetensors"), rtol=0, atol=1e-6)


def test_a_failed_quantising_leaves_all_shards_whole(monkeypatch):
    run = train(tiny.saved("base", tie_word_embeddings=False), settings={"max_steps": 1})
    monkeypatch.setattr(weights, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(exporting, "quantize", lambda *_: 1 / 0)

    with pytest.raises(UserError, match="quantising failed"):
        export_model(run.policy, "out", ExportOptions(dtype="float32", quantize="int4"))

    torch.testing.assert_close(reloaded_logits("out"), plain.logits(run.module.model))


def test_unloaded_tensors_that_the_loader_renames_are_taken_over():
    tiny.saved("base", "qwen3_moe", num_hidden_layers=3)  # the last layer stands for one that predicts further tokens
    published.write("base/config.json", read("base/config.json") | {"num_hidden_layers": 2})

    export_model(train("base", settings={"max_steps": 1}).policy, "out")

    assert dtypes("out") == dtypes("base")


@pytest.mark.parametrize(("setting", "value", "stays"), [("layer_norm_epsilon", 0.1, True), ("n_layer", 1, False)])
def test_only_cutting_layers_leaves_unloaded_tensors_out(setting, value, stays):
    file = f"{tiny.saved('base', 'gpt2')}/model.safetensors"
    save_file({name: one.clone() for name, one in load_file(file).items()} | {"mtp.fc.weight": torch.ones(2)}, file)

    export_model(train("base", config_overrides={setting: value}, settings={"max_steps": 1}).policy, "out")

    assert (dtypes("out").keys() == dtypes("base").keys()) == stays
    assert ("transformer.h.1.ln_1.weight" in dtypes("out")) == stays


def test_unloaded_tensors_of_a_pickled_base_are_named(capsys):
    file = Path(published.saved("base"), "model.safetensors")
    torch.save(load_file(file), "base/pytorch_model.bin")
    file.unlink()

    export_model(train("base", settings={"max_steps": 1}).policy, "out", ExportOptions(dtype="base"))

    assert set(dtypes("out").values()) == {torch.bfloat16}
    assert "the export lacks what training does not load: mtp.fc.weight" in " ".join(capsys.readouterr().err.split())


def test_plain_unloaded_tensors_pass_through_a_quantised_export_and_a_run_on_it():
    file = f"{tiny.saved('base', **WIDE)}/model.safetensors"
    save_file({name: one.clone() for name, one in load_file(file).items()} | {"mtp.fc.weight": torch.ones(2)}, file)
    export_model(train("base", settings={"max_steps": 1}).policy, "int4", ExportOptions(quantize="int4"))

    export_model(train("int4", tuning=LoRA(), settings={"max_steps": 1}).policy, "out")

    assert dtypes("out").keys() == dtypes("base").keys()
    assert "quantization_config" not in read("out/config.json")


def test_the_template_of_another_folder_s_tokenizer_reaches_the_processor_s_files():
    published.write(f"{published.saved('base')}/chat_template.json", {"chat_template": tiny.TEMPLATE})
    template = "> " + tiny.TEMPLATE
    tiny.tokenizer(template).save_pretrained("other")

    export_model(train("base", tokenizer="other", settings={"max_steps": 1}).policy, "out")

    assert read("out/chat_template.json") == {"chat_template": template}
    assert Path("out/tokenizer.json").read_bytes() == Path("other/tokenizer.json").read_bytes()


def test_generation_settings_that_a_program_has_set_are_exported():
    model = AutoModelForCausalLM.from_pretrained(published.saved("base"))
    model.generation_config.repetition_penalty = 1.25

    export_model(train(model, settings={"max_steps": 1}).policy, "out")

    settings = read("out/generation_config.json")
    assert (settings["repetition_penalty"], settings["max_length"]) == (1.25, 99)


def test_a_head_that_lora_unties_is_untied_in_the_text_config_too():
    families.saved("base", "Qwen3.5", tie_word_embeddings=True)
    published.write("base/config.json", read("base/config.json") | {"tie_word_embeddings": True})
    file = "base/model.safetensors"
    save_file({name: one.clone() for name, one in load_file(file).items() if name != "lm_head.weight"}, file)

    export_model(train("base", tuning=LoRA(target_modules=["lm_head"]), settings={"max_steps": 2}).policy, "out")

    config = read("out/config.json")
    assert (config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]) == (False, False)
    assert "lm_head.weight" in dtypes("out")
