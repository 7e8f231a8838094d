"""A `Run` gives a Python program what the commands give."""

from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_llm import FSDP, LoRA, Run, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.running import SGD, assert_same_folders, board, command, weights
from tests.strategies import runs

pytestmark = pytest.mark.usefixtures("rows")


def run_of(model, folder="run", tuning=None, trainer=None, **groups):
    data = SFTData("chats.jsonl", val_sources=Path("chats.jsonl"), test_sources="chats.jsonl", global_batch_size=3)
    trainer = {"accelerator": "cpu"} | (trainer or {})
    return Run(SFTModule(model, tuning=tuning, **SGD), data, folder, trainer=trainer, **groups)


def plain_loss(folder, rows):
    with torch.no_grad():
        return plain.sft_loss(AutoModelForCausalLM.from_pretrained(folder), rows).item()


def test_fit_leaves_the_folder_that_the_command_leaves(llama):
    expected = runs.alone(runs.line(llama) + " --seed_everything 7")

    run_of(llama, seed=7).fit()

    assert_same_folders("run", expected)
    assert {path.name for path in Path("run").iterdir()} == {path.name for path in Path(expected).iterdir()}


def test_a_run_resumes_from_python_and_from_the_command_line(llama):
    run_of(llama, "whole", LoRA(r=4)).fit()
    run_of(llama, tuning=LoRA(r=4), trainer={"max_steps": 1}).fit("last")

    run_of(llama, tuning=LoRA(r=4), trainer={"max_steps": 2}).fit("last")
    assert command("fit --trainer.default_root_dir run --ckpt_path last --trainer.max_steps 4") == 0

    assert board("run")["train/loss"] == board("whole")["train/loss"]
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_a_folder_that_holds_a_run_is_refused(llama):
    run_of(llama, trainer={"max_steps": 1}).fit()

    with pytest.raises(UserError, match="holds a run already"):
        run_of(llama).fit()


def test_one_run_scores_before_and_after_its_fit_and_exports(llama, rows):
    run = run_of(llama)

    before = run.validate()
    run.fit()
    run.export("halved", dtype="bfloat16")

    assert before["val/loss"] == pytest.approx(plain_loss(llama, rows), abs=1e-5)
    assert run.validate()["val/loss"] == pytest.approx(plain_loss("run/model", rows), abs=1e-5)
    assert run.test("last")["test/loss"] == pytest.approx(plain_loss("run/model", rows), abs=1e-5)
    halved = {name: weight.bfloat16() for name, weight in weights("run").items()}
    torch.testing.assert_close(load_file("halved/model.safetensors"), halved, rtol=0, atol=0)


def test_check_gives_figures_and_writes_nothing(llama):
    figures = run_of(llama).check()

    assert (figures["steps"], figures["path"]) == (4, "tree")
    assert not Path("run").exists()
    with pytest.raises(UserError, match=r"there is no checkpoint gone\.ckpt"):
        run_of(llama).check("gone.ckpt")


def test_what_a_config_cannot_hold_is_named(llama, capsys):
    module = SFTModule(tiny.model(), tokenizer=llama)

    Run(module, SFTData("chats.jsonl"), "run", trainer={"callbacks": [L.Callback()]}).fit()

    assert "config.yaml cannot hold model.pretrained, trainer.callbacks" in capsys.readouterr().err
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert saved["model"]["init_args"]["pretrained"] == "<LlamaForCausalLM given in Python>"


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"trainer": {"max_step": 1}}, 'trainer has no key "max_step"'),
        ({"trainer": {"default_root_dir": "other"}}, "give the folder or trainer.default_root_dir, not both"),
        ({"checkpoint": {"every": 1}}, 'checkpoint has no key "every"'),
    ],
)
def test_a_wrong_argument_is_named(groups, message, llama):
    with pytest.raises(UserError, match=message):
        run_of(llama, **groups)


def fits_and_scores_sharded(model):
    run = run_of(model, trainer={"devices": 2, "strategy": FSDP()})
    run.fit()
    with pytest.raises(UserError, match="pass a ckpt_path"):
        run.validate()
    Path("loss").write_text(str(run.validate("last")["val/loss"]))


@pytest.mark.slow
def test_a_sharded_run_fits_and_then_scores_its_checkpoint(llama, rows):
    on_ranks(2, partial(fits_and_scores_sharded, llama))

    assert float(Path("loss").read_text()) == pytest.approx(plain_loss("run/model", rows), abs=1e-5)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["strategy"]["class_path"].endswith(".FSDP")
