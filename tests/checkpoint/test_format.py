import contextlib
import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lit_llm import Full, LoRA, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import board, command, fit


def saving(folder, **when):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)
    return {"callbacks": [saver], "enable_checkpointing": True}


def lora_run(llama, **module):
    return SFTModule(llama, **{"tuning": LoRA()} | module), SFTData("chats.jsonl", global_batch_size=4)


@pytest.mark.parametrize("tuning", [Full(), LoRA(dropout=0.2)], ids=["full", "lora"])
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_epochs": None, "max_steps": 8}], ids=["epochs", "steps"])
@pytest.mark.parametrize("size", [{"global_batch_size": 4}, {"global_batch_tokens": 450}], ids=["rows", "tokens"])
@pytest.mark.slow
def test_resuming_after_any_step_gives_the_unbroken_run_exactly(tuning, length, size, rows):
    folder = tiny.saved("model", "gpt2", resid_pdrop=0.1)

    def run(**settings):
        module = SFTModule(folder, tuning=tuning, optimizer={"lr": 0.01}, schedule={"warmup_steps": 2})
        return module, fit(module, SFTData("chats.jsonl", val_sources="chats.jsonl", **size), **length, **settings)

    unbroken, curves = run(**saving("saved", every_n_train_steps=1))

    for step in (2, 3, 4, 6):  # within an epoch, and at the end of one
        resumed, rest = run(ckpt_path=f"saved/{step}.ckpt")
        for tag in ("train/loss", "train/lr", "val/loss"):
            assert rest.points[tag] == {at: value for at, value in curves.points[tag].items() if at > step}
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stop", [2, 3])
def test_a_run_that_max_steps_ended_continues_as_a_longer_one(stop, llama, rows):
    def run(**settings):
        return fit(*lora_run(llama, schedule={"name": "constant"}), max_epochs=2, **settings)["train/loss"]

    first = run(max_steps=stop, **saving("saved"))

    assert first + run(ckpt_path=f"saved/{stop}.ckpt") == run()


def test_a_resumed_run_takes_its_optimizer_settings_from_the_config(llama, rows):
    fit(*lora_run(llama), **saving("saved"))
    module, data = lora_run(llama, optimizer={"lr": 0.5, "weight_decay": 0.25}, schedule={"name": "constant"})

    curves = fit(module, data, ckpt_path="saved/3.ckpt", max_epochs=2)

    assert curves["train/lr"] == [0.5] * 3
    assert module.trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.25


def test_a_lora_checkpoint_has_a_format_version_and_only_the_adapters(llama, rows):
    fit(*lora_run(llama), **saving("saved"))

    checkpoint = torch.load("saved/3.ckpt", weights_only=True)

    assert checkpoint["lit_llm"]["format_version"] == 1
    assert checkpoint["state_dict"]
    assert all("lora_" in name for name in checkpoint["state_dict"])


@pytest.mark.parametrize(
    ("module", "data", "named"),
    [
        ({"tuning": LoRA(alpha=4)}, {}, "the tuning.alpha was 16 and is 4"),
        ({"tuning": Full()}, {}, "the tuning was LoRA and is Full"),
        ({"optimizer": {"name": "sgd"}}, {}, "the optimizer was adamw and is sgd"),
        ({}, {"global_batch_size": 5}, "global_batch_size was 4 and is 5"),
        ({}, {"holdout": 2}, "the number of training examples was 10 and is 8"),
        ({}, {"score": "last"}, "the digest of the training tokens"),
    ],
)
def test_resuming_a_different_run_is_refused_with_the_difference(module, data, named, llama, rows):
    fit(*lora_run(llama), **saving("saved"))
    changed = SFTData("chats.jsonl", **{"global_batch_size": 4} | data)

    with pytest.raises(UserError, match=named):
        fit(lora_run(llama, **module)[0], changed, ckpt_path="saved/3.ckpt", max_epochs=2)


def test_adapters_are_not_put_on_a_base_that_has_changed(rows):
    fit(*lora_run(tiny.saved("base")), **saving("saved"))
    tiny.saved("base", seed=1)

    with pytest.raises(UserError, match="trained on other frozen weights"):
        SFTModule.load_from_checkpoint("saved/3.ckpt")


def test_a_base_that_has_moved_can_be_named(rows):
    module, data = lora_run(tiny.saved("base"))
    fit(module, data, **saving("saved"))
    shutil.move("base", "elsewhere")

    loaded = SFTModule.load_from_checkpoint("saved/3.ckpt", pretrained="elsewhere")

    assert plain.logits(loaded.model).equal(plain.logits(module.model))


@pytest.mark.parametrize("tuning", [Full(), LoRA()], ids=["full", "lora"])
@pytest.mark.parametrize("source", ["folder", "random", "built"])
def test_a_checkpoint_alone_gives_the_trained_model_from_any_folder(source, tuning, rows):
    settings = {
        "folder": {"pretrained": tiny.saved("base")},
        "random": {"pretrained": "base", "random_init": True, "config_overrides": {"num_hidden_layers": 1}},
        "built": {"pretrained": tiny.model(seed=3), "tokenizer": tiny.tokenizer()},
    }[source]
    module = SFTModule(**settings, tuning=copy.copy(tuning), optimizer={"lr": 0.01})
    fit(module, SFTData("chats.jsonl"), **saving("saved"))
    os.chdir("saved")

    SFTModule.load_from_checkpoint("1.ckpt").export("exported")

    exported = AutoModelForCausalLM.from_pretrained("exported")
    torch.testing.assert_close(plain.logits(exported), plain.logits(module.model), rtol=0, atol=1e-5)


def test_a_resumed_run_keeps_the_date_that_its_template_saw(rows):
    folder = tiny.saved("model", template="{{ strftime_now('%Y-%m-%d') }}" + tiny.TEMPLATE)

    def run(date, **settings):
        module = SFTModule(folder, schedule={"name": "constant"})
        return fit(module, SFTData("chats.jsonl", global_batch_size=4, template_date=date), **settings)["train/loss"]

    unbroken = run("2001-02-03", **saving("saved", every_n_train_steps=1))

    assert run(None, ckpt_path="saved/1.ckpt") == unbroken[1:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"lit_llm": {"format_version": 99}}, "has format 99, which needs a newer lit-llm"),
        ({"state_dict": {}}, "was not written by lit-llm"),
        ({"lit_llm": Path("an object")}, "is damaged, or is not a checkpoint"),
    ],
)
def test_a_file_that_is_not_our_checkpoint_is_refused(content, message):
    torch.save(content, "other.ckpt")

    with pytest.raises(UserError, match=message):
        SFTModule.load_from_checkpoint("other.ckpt")


@pytest.mark.parametrize("way", ["model", "optimizer"])
def test_a_checkpoint_cannot_name_code_to_run(way, llama, rows, monkeypatch):
    fit(*lora_run(llama), **saving("saved"))
    checkpoint = torch.load("saved/3.ckpt")
    Path(tiny.saved("own"), "payload.py").write_text("open('ran', 'w').close()\n")
    monkeypatch.syspath_prepend("own")
    config = json.loads(Path("own/config.json").read_text())
    Path("own/config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "payload.Config"}}))
    if way == "model":
        checkpoint["lit_llm"]["policy"]["origin"] |= {"pretrained": "own", "trust_remote_code": True}
    else:
        checkpoint["lit_llm"]["settings"]["optimizer"]["name"] = "payload.Optimizer"
    torch.save(checkpoint, "crafted.ckpt")

    with contextlib.suppress(UserError):
        SFTModule.load_from_checkpoint("crafted.ckpt")

    assert command("export crafted.ckpt exported") == 0
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["sft-full", "dpo-lora", "sft-rotation"])
def test_checkpoints_of_format_1_resume_and_export(name):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", ".", dirs_exist_ok=True)
    start = f"--config {name}.yaml --ckpt_path {name}.ckpt"

    assert command(f"fit {start} --trainer.default_root_dir resumed") == command(f"export {name}.ckpt exported") == 0

    assert torch.load(f"{name}.ckpt")["lit_llm"]["format_version"] == 1
    losses = json.loads(Path("losses.json").read_text())[name]
    assert board("resumed")["train/loss"] == pytest.approx({3: losses[2], 4: losses[3]}, abs=2e-5)
