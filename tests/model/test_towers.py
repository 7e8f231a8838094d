"""Checkpoints that hold more than a text model: towers, and tensors that transformers does not load."""

import copy
import json
from pathlib import Path

import lightning as L
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3_5ForConditionalGeneration

from lit_llm import LoRA, SFTData, SFTModule, UserError
from tests import families, plain, tiny
from tests.running import SGD, assert_same_run, command, fit

pytestmark = pytest.mark.usefixtures("rows")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As Qwen3.5 ships: with weights for multi-token prediction, and a processor."""
    folder = families.saved(tmp_path_factory.mktemp("qwen"), "Qwen3.5")
    file = f"{folder}/model.safetensors"
    save_file({name: one.clone() for name, one in load_file(file).items()} | {"mtp.fc.weight": torch.rand(4, 4)}, file)
    Path(folder, "preprocessor_config.json").write_text('{"patch_size": 4}')
    return folder


def in_order():
    return SFTData("chats.jsonl", global_batch_size=5, shuffle=False)


def test_a_run_names_what_it_leaves_alone_and_its_export_has_all_of_that(qwen, capsys):
    decay = "--model.optimizer '{lr: 0.01, weight_decay: 0.5}' --trainer.max_steps 1 --trainer.default_root_dir run"

    assert command(f"fit --model.pretrained {qwen} --data.sources chats.jsonl {decay}") == 0
    assert command("export run/checkpoints/last.ckpt again") == 0

    printed = capsys.readouterr()
    assert "1 tensor not used, such as mtp.fc.weight" in printed.err
    assert "Frozen   visual: " in printed.out
    base = load_file(f"{qwen}/model.safetensors")
    for folder in ("run/model", "again"):
        exported = load_file(f"{folder}/model.safetensors")
        assert exported.keys() == base.keys()
        assert all(exported[name].equal(base[name]) for name in base if "visual" in name or "mtp" in name)
        assert not exported["lm_head.weight"].equal(base["lm_head.weight"])
        assert Path(folder, "preprocessor_config.json").read_text() == '{"patch_size": 4}'
        assert "AutoModelForImageTextToText.from_pretrained" in Path(folder, "README.md").read_text()


def test_a_tower_stays_behind_when_the_module_moves_and_is_a_part_of_the_model_again_afterwards(rows):
    class Moving(L.Callback):
        def on_train_start(self, trainer, module):
            moved = copy.deepcopy(module.model).to("meta").state_dict()
            self.left_behind = {name for name, one in moved.items() if not one.is_meta}

    expected, built, moving = families.model("Gemma 3"), families.model("Gemma 3"), Moving()
    module = SFTModule(built, tokenizer=tiny.tokenizer(), **SGD)

    curves = fit(module, in_order(), callbacks=[moving])

    assert moving.left_behind == {name for name in expected.state_dict() if "vision" in name or "projector" in name}
    assert_same_run(curves, built, plain.train(expected, rows, 5), expected)
    assert dict(built.named_parameters()).keys() == dict(expected.named_parameters()).keys()


@pytest.mark.parametrize(
    "targets",
    [["model.layers.1.mlp.up_proj"], r"model\.layers\.1\.mlp\.up_proj", r".*language_model.*\.1\.mlp\.up_proj"],
)
def test_targets_match_under_the_names_of_the_text_model_alone_too(targets):
    adapted = LoRA(target_modules=targets).apply(families.model("Qwen3.5"), [])

    assert adapted.targeted_module_names == ["model.language_model.layers.1.mlp.up_proj"]


def test_a_target_that_towers_have_too_is_adapted_in_the_text_model_alone():
    LoRA(target_modules=["q_proj"]).apply(families.model("Gemma 4"), []).save_pretrained("adapter")

    loaded = PeftModel.from_pretrained(families.model("Gemma 4"), "adapter", strict_adapter_check="error")

    assert loaded.targeted_module_names == [f"model.language_model.layers.{n}.self_attn.q_proj" for n in (0, 1)]
    with pytest.raises(UserError, match=r"matches only layers of model\.vision_tower.*which text never reaches"):
        LoRA(target_modules=["fc1"]).apply(families.model("Gemma 3"), [])


@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [3, 4]}], ids=str)
def test_an_adapter_for_the_text_model_alone_is_merged_into_the_shipped_class(more, qwen):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **more)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(qwen), config)
    for weight in adapted.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained("adapter")

    model, _ = SFTModule(qwen, adapters="adapter").source.load(torch.float32, seed=0)

    assert type(model) is Qwen3_5ForConditionalGeneration
    torch.testing.assert_close(plain.logits(model), plain.logits(adapted), rtol=0, atol=1e-4)


def test_an_adapter_with_weights_that_fit_no_layer_is_refused(llama):
    get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    file = "adapter/adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): one.clone() for name, one in load_file(file).items()}, file)

    with pytest.raises(
        UserError, match=r"does not fit: it has weights for layers that the model lacks, such as .*blocks"
    ):
        fit(SFTModule(llama, adapters="adapter"), in_order())


def test_a_class_that_is_no_causal_language_model_is_refused_by_name(check):
    tiny.saved("model")
    Path("model/config.json").write_text(json.dumps({"model_type": "t5", "architectures": ["T5Model"]}))

    problems = check("--model.pretrained model --data.sources chats.jsonl")["problems"]

    assert "model (T5Model) cannot be trained: it is not a causal language model" in problems[0]
