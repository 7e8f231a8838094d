"""Each argument of Lightning's Trainer is honoured, or refused with the reason."""

import inspect
import logging
import re
from pathlib import Path

import lightning as L
import pytest
import torch

from lit_llm import Run, SFTData, SFTModule, UserError
from lit_llm.run.trainer_support import HONOURED, REFUSED, WITHOUT_EFFECT, check_arguments
from tests import tiny
from tests.running import board, command, fit

pytestmark = pytest.mark.usefixtures("rows")

DEFAULTS = {name: one.default for name, one in inspect.signature(L.Trainer).parameters.items()}


@pytest.fixture
def line(llama):
    """Three steps an epoch."""
    return f"""--model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 4
        --trainer.default_root_dir run --export.model false"""


def test_each_argument_is_in_one_table():
    assert sorted([*HONOURED, *WITHOUT_EFFECT, *REFUSED]) == sorted(DEFAULTS)


def test_an_argument_of_a_newer_lightning_is_refused_once_it_is_set():
    check_arguments(DEFAULTS | {"novelty": 0}, DEFAULTS | {"novelty": 0})

    with pytest.raises(UserError, match=r"trainer\.novelty is not supported"):
        check_arguments(DEFAULTS | {"novelty": 1}, DEFAULTS | {"novelty": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--trainer.gradient_clip_val -1", "gradient_clip_val must be 0 or more, not -1"),
        ("--trainer.limit_train_batches 0", "limit_train_batches is 0"),
        ("--trainer.limit_train_batches 0.1", "leaves none of an epoch's 3 steps"),
        ("--trainer.limit_val_batches -1", "invalid value -1 for limit_val_batches"),
        ("--trainer.max_steps 0", "max_steps is 0, so the run would take no step"),
        ("--trainer.max_epochs 0", "max_epochs is 0, so the run would take no step"),
        ("--trainer.max_time 00:00:00:00", "would take no step"),
        ("--trainer.max_time soon", "max_time"),
        ("--trainer.min_epochs 2", "min_epochs is 2, but the run ends after 3 steps"),
        ("--trainer.min_steps 4", "min_steps is 4, but the run ends after 3 steps"),
        ("--trainer.check_val_every_n_epoch 0", "check_val_every_n_epoch must be 1 or more"),
        ("--trainer.accumulate_grad_batches 0", "accumulate_grad_batches must be 1 or more"),
        ("--trainer.gradient_clip_algorithm sideways", "sideways"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--trainer.barebones true", "barebones is not supported"),
        ("--trainer.model_registry me/model", "model_registry is not supported"),
        ("--trainer.default_root_dir s3://bucket/run", "not a URL"),
        ("--seed_everything=-1", "seed_everything is a whole number"),
        ("--data.holdout 2 --trainer.limit_val_batches 0 --export.checkpoint best", "best needs validation"),
        ("--data.holdout 2 --validation.every_n_steps 2 --trainer.val_check_interval 0.5", "set only the first"),
        ("--trainer.default_root_dir simplecache::s3://bucket/run", "not a URL"),
        ("--profile.steps 1 --profile.ranks 1", "profile.ranks has 1"),
        ("--profile.steps 1 --trainer.profiler pytorch", "both start PyTorch's profiler"),
        ("--model.optimizer.args '{weight_decay: 0.1}'", "set optimizer.weight_decay"),
        ("--model.router_aux_loss 0.1", "shows no routers"),
        ("--model.pretrained bloom --model.attention sdpa", "attention: sdpa is not supported"),
    ],
)
def test_fit_and_check_refuse_alike_and_leave_nothing(arguments, named, line, check, capsys):
    if "bloom" in arguments:
        tiny.saved("bloom", "bloom")

    assert command(f"fit {line} {arguments}") == 1

    assert named in capsys.readouterr().err
    assert named in " ".join(check(f"{line} {arguments}")["problems"])
    assert not Path("run").exists() and not Path("s3:").exists()


def test_check_refuses_prompts_for_a_pipeline(line, check):
    pipeline = "--trainer.devices 2 --trainer.strategy lit_llm.ModelParallel --trainer.strategy.pipeline 2"

    found = check(f"{line} {pipeline} --data.holdout 2 --validation.prompts [why] --data.sources gone.jsonl")

    assert "cannot be answered by a pipeline" in " ".join(found["problems"])


def test_a_stock_trainer_s_negative_clipping_is_refused(llama):
    with pytest.raises(UserError, match="gradient_clip_val"):
        fit(SFTModule(llama), SFTData("chats.jsonl"), gradient_clip_val=-1)


def test_harmless_values_still_run_and_the_last_step_is_validated(line, capsys):
    harmless = "--trainer.min_epochs 1 --trainer.inference_mode false --trainer.check_val_every_n_epoch 2"
    harmless += " --trainer.gradient_clip_val .inf"

    assert command(f"fit {line} --data.val_sources chats.jsonl --trainer.limit_val_batches 0.1 {harmless}") == 0

    assert list(board("run")["val/loss"]) == [3]
    assert "trainer.inference_mode has no effect" in capsys.readouterr().err


def test_overfit_batches_trains_on_the_same_steps_in_each_epoch(line):
    assert command(f"fit {line} --model.optimizer.lr 0 --trainer.overfit_batches 2 --trainer.max_epochs 2") == 0

    first, second, *rest = board("run")["train/loss"].values()
    assert rest == [first, second] and first != second


@pytest.mark.parametrize(("least", "end"), [("", 2), ("--trainer.min_steps 4", 4), ("--trainer.min_epochs 2", 6)])
def test_early_stopping_waits_for_the_minimum(least, end, line, capsys):
    stuck = "--model.optimizer.lr 0 --data.val_sources chats.jsonl --validation.every_n_steps 1 --validation.patience 1"

    assert command(f"fit {line} {stuck} --trainer.max_epochs 3 {least}") == 0

    assert max(board("run")["train/loss"]) == end
    assert f"Stopped early, after step {end} of 9" in capsys.readouterr().err


def test_the_profiler_s_report_is_shown(line, caplog):
    logging.getLogger("lightning.pytorch.profilers").addHandler(caplog.handler)

    assert command(f"fit {line} --trainer.profiler simple") == 0

    logging.getLogger("lightning.pytorch.profilers").removeHandler(caplog.handler)
    assert "Profiler Report" in caplog.text


def test_a_url_given_as_a_path_never_becomes_a_local_folder(llama):
    module = SFTModule(llama)
    fit(module, SFTData("chats.jsonl"))

    with pytest.raises(UserError, match="not a URL"):
        Run(module, SFTData("chats.jsonl"), Path("gs://bucket/run"))
    with pytest.raises(UserError, match="not a URL"):
        module.export("gs://bucket/model")


def test_on_a_mac_fit_takes_the_device_that_check_plans_for(line, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("lightning.fabric.accelerators.mps.MPSAccelerator.is_available", lambda: True)

    assert command(f"check {line}") == command(f"fit {line}") == 0

    printed = capsys.readouterr()
    assert re.findall(r"^Device +(?:1 x )?(\w+)", printed.out, re.MULTILINE) == ["CPU", "CPU"]
    assert "only with trainer.accelerator: mps" in printed.err
