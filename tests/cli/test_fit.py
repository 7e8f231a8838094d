"""`fit`, `validate` and `test`, and the run folder."""

import contextlib
import io
import json
import logging
import os
import re
import shutil
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_llm import LoRA, SFTData, SFTModule
from tests import plain, tiny
from tests.running import board, command, fit

# Every part of a config in its long form, with the intervals made short.
CONFIG = """
seed_everything: 7
model:
  class_path: SFTModule
  init_args:
    pretrained: base
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16, dropout: 0.05}}
    optimizer: {name: adamw, lr: 1.0e-2, weight_decay: 0.0}
    schedule: {name: cosine, warmup_steps: 2}
    gradient_checkpointing: false
data:
  class_path: SFTData
  init_args:
    sources: [{path: chats.jsonl}]
    holdout: 0.2
    max_length: 1024
    global_batch_size: 3
    micro_batch_tokens: 2048
    shuffle: true
    share_prefixes: true
validation: {every_n_steps: 2}
checkpoint: {every_n_steps: 2, keep: 2}
trainer:
  max_steps: 5
  gradient_clip_val: 1.0
  default_root_dir: runs/demo
"""
RUN = Path("runs/demo")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A working folder in which CONFIG has run, with what that printed, and what libraries warned of or logged."""
    folder, out, err, logged = tmp_path_factory.mktemp("finished"), io.StringIO(), io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(mock.patch.dict(os.environ, LIT_LLM_CACHE=str(folder / "cache")))
        tiny.saved("base")
        tiny.write("chats.jsonl", [*tiny.chats(10), {"messages": [{"role": "user", "content": "Anyone?"}]}])
        Path("my.yaml").write_text(CONFIG)
        for name in ("", "lightning", "lightning.pytorch", "transformers", "datasets", "torch"):
            logging.getLogger(name).addHandler(handler := logging.StreamHandler(logged))
            stack.callback(logging.getLogger(name).removeHandler, handler)
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        warned = stack.enter_context(warnings.catch_warnings(record=True, action="always", category=UserWarning))
        warnings.simplefilter("ignore", DeprecationWarning)  # as Python does outside tests
        assert command("fit --config my.yaml") == 0
    return folder, out.getvalue(), err.getvalue(), [str(one.message) for one in warned] + logged.getvalue().splitlines()


@pytest.fixture
def curves(finished):
    """That run's curves, with a copy of its working folder as this test's."""
    shutil.copytree(finished[0], ".", dirs_exist_ok=True)
    return board(RUN)


def figure(printed, tag):
    return float(re.search(rf"^{tag} +(\S+)$", printed, re.MULTILINE)[1])


def test_the_run_folder_holds_config_checkpoints_results_and_dropped_rows(curves):
    names = {"config.yaml", "checkpoints", "model", "adapter", "tensorboard", "dropped_rows.jsonl"}

    assert {path.name for path in RUN.iterdir()} == names
    assert {path.stem for path in (RUN / "checkpoints").iterdir()} == {"step-000004", "step-000005", "last", "best"}
    assert torch.load(RUN / "checkpoints/last.ckpt")["global_step"] == 5
    dropped = json.loads((RUN / "dropped_rows.jsonl").read_text())
    assert (dropped["file"], dropped["line"], dropped["dropped"]) == ("chats.jsonl", 11, "no answer")


def test_the_model_loads_in_transformers_and_the_adapter_in_peft(curves):
    merged = plain.logits(AutoModelForCausalLM.from_pretrained(RUN / "model"))

    torch.testing.assert_close(merged, plain.logits(PeftModel.from_pretrained(tiny.model(), RUN / "adapter")))
    assert not torch.allclose(merged, plain.logits(tiny.model()), atol=1e-2)
    assert AutoTokenizer.from_pretrained(RUN / "model").chat_template == tiny.TEMPLATE


def test_tensorboard_counts_optimizer_steps_from_one(curves):
    each_step = "train/loss train/grad_norm train/lr train/token_accuracy perf/tokens_per_second perf/peak_memory_gb"

    for tag in each_step.split():
        assert list(curves[tag]) == [1, 2, 3, 4, 5], tag
    assert list(curves["val/loss"]) == list(curves["val/token_accuracy"]) == [2, 4, 5]
    assert [curves["train/lr"][step] for step in (1, 2)] == pytest.approx([0.005, 0.01])


def test_the_terminal_shows_the_plan_the_progress_and_what_to_run_next(finished):
    expected = [
        r"Model +base: [\d,]+ parameters, [\d,]+ \(.*%\) trainable",
        r"Rows +8 train, 2 validation; 1 dropped",
        r"Tokens +[\d,]+ an epoch.*sharing saves \d+%",
        r"Steps +5, each of 3 examples",
        r"step 4/5 +loss \d.* tokens/s .* left",
        r"Model +runs/demo/model",
        r"lit-llm generate runs/demo/model",
    ]

    assert re.search(".*".join(expected), finished[1], re.DOTALL)


def test_no_library_speaks_in_a_correct_run(finished):
    _, _, err, from_libraries = finished

    assert from_libraries == []
    assert err == "Warning: chats.jsonl: format messages; 11 rows read, 10 kept, 1 dropped (no answer: 1)\n"


def test_a_stock_trainer_gives_the_command_lines_numbers(curves):
    L.seed_everything(7)
    module = SFTModule(
        "base", tuning=LoRA(r=8, alpha=16, dropout=0.05), optimizer={"lr": 1e-2}, schedule={"warmup_steps": 2}
    )

    stock = fit(module, SFTData("chats.jsonl", holdout=0.2, global_batch_size=3), max_steps=5, max_epochs=None)

    for tag in ("train/loss", "train/grad_norm", "train/lr"):
        assert stock.points[tag] == pytest.approx(curves[tag], rel=1e-6)


def test_the_saved_config_repeats_the_run(curves):
    assert command(f"fit --config {RUN}/config.yaml --trainer.default_root_dir again") == 0

    again = board("again")
    assert (again["train/loss"], again["val/loss"]) == (curves["train/loss"], curves["val/loss"])


def test_a_folder_that_holds_a_run_is_refused_and_left_alone(curves, capsys):
    before = {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}

    assert command("fit --config my.yaml --model.optimizer.lr 1") == 1

    assert "runs/demo holds a run already" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()} == before


def test_last_resumes_a_run_that_was_cut_short(curves, capsys):
    weights = (RUN / "model/model.safetensors").read_bytes()
    shutil.rmtree(RUN / "model")
    (RUN / "checkpoints/step-000005.ckpt").unlink()
    shutil.copy(RUN / "checkpoints/step-000004.ckpt", RUN / "checkpoints/last.ckpt")

    assert command("fit --config my.yaml --ckpt_path last") == 0

    assert re.findall(r"step (\d)/5", capsys.readouterr().out) == ["5"]
    assert (RUN / "model/model.safetensors").read_bytes() == weights
    assert board(RUN)["train/loss"] == curves["train/loss"]


@pytest.mark.parametrize(
    "where",
    [
        f"--ckpt_path {RUN}/checkpoints/last.ckpt",
        f"--ckpt_path=~/{RUN}/checkpoints/last.ckpt",
        f"--ckpt_path last --trainer.default_root_dir=~/{RUN}",
    ],
)
def test_validate_repeats_the_last_figure_from_the_checkpoint_alone(where, curves, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))

    assert command(f"validate {where}") == 0

    assert figure(capsys.readouterr().out, "val/loss") == pytest.approx(curves["val/loss"][5], abs=1e-6)
    assert board(RUN) == curves


@pytest.mark.parametrize(("option", "model"), [("", "base"), ("--ckpt_path last", RUN / "model")])
def test_test_scores_a_folders_test_file_with_the_pretrained_model_or_a_checkpoint(option, model, curves, capsys):
    Path("set").mkdir()
    tiny.write("set/train.jsonl", tiny.chats(10))
    tiny.write("set/test.jsonl", rows := tiny.chats(3, seed=1))
    expected = plain.sft_loss(AutoModelForCausalLM.from_pretrained(model), rows).item()

    assert command(f"test --config my.yaml --data.sources set {option}") == 0

    assert figure(capsys.readouterr().out, "test/loss") == pytest.approx(expected, abs=1e-5)


def test_the_shortest_command_trains_one_epoch_in_steps_of_16_in_a_new_folder(llama):
    tiny.write("chats.jsonl", tiny.chats(17))

    assert command(f"fit --model.pretrained {llama} --data.sources chats.jsonl") == 0

    (folder,) = Path("runs").iterdir()
    assert list(board(folder)["train/loss"]) == [1, 2]
    assert (folder / "model/config.json").exists() and not (folder / "adapter").exists()
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["gradient_clip_val"] == 1.0


def test_later_configs_and_options_change_only_what_they_name(llama, rows):
    first = {"model": {"pretrained": llama, "optimizer": {"name": "sgd", "lr": 5.0}, "schedule": {"name": "constant"}}}
    second = {"model": {"init_args": {"optimizer": {"momentum": 0.9}}}, "data": {"shuffle": False}}
    Path("first.yaml").write_text(yaml.dump(first | {"data": {"global_batch_size": 4}}))
    Path("second.yaml").write_text(yaml.dump(second | {"trainer": {"default_root_dir": "run"}}))
    sources = f"[{tiny.write('a.jsonl', rows[:3])},{tiny.write('b.jsonl', rows[3:])}]"
    options = f"--model.optimizer.lr 0.1 --data.sources {sources} --export.model false --ckpt_path last"

    assert command(f"fit --config first.yaml --config second.yaml {options}") == 0

    losses, _ = plain.train(tiny.model(), rows, 4)
    assert list(board("run")["train/loss"].values()) == pytest.approx(losses, abs=2e-5)
    assert not Path("run/model").exists()


def test_an_access_token_is_used_and_is_in_no_file_or_output(llama, rows, monkeypatch, capsys):
    def load_dataset(path, token, **_):
        assert token == "hf_verySecret"
        return DatasetDict(train=Dataset.from_list(rows))

    monkeypatch.setattr("lit_llm.data.reading.hub.load_dataset", load_dataset)

    assert command(f"fit --model.pretrained {llama} --data.sources '[{{path: me/set, token: hf_verySecret}}]'") == 0

    saved = yaml.safe_load(next(Path("runs").glob("*/config.yaml")).read_text())
    assert saved["data"]["init_args"]["sources"] == [{"path": "me/set"}]
    assert not [path for path in Path().rglob("*") if path.is_file() and b"verySecret" in path.read_bytes()]
    assert "verySecret" not in "".join(capsys.readouterr())


def test_resuming_a_finished_run_keeps_the_settings_that_it_was_trained_with(llama, rows):
    line = f"fit --model.pretrained {llama} --data.sources chats.jsonl --trainer.default_root_dir run --ckpt_path last"

    assert command(f"{line} --model.optimizer.lr 0.125") == command(f"{line} --model.optimizer.lr 0.375") == 0

    for file in ("config.yaml", "model/README.md"):
        assert "lr: 0.125" in Path("run", file).read_text()
