"""Runs lit-llm as its users do, and reads back what it logged."""

import itertools
import shlex
from collections import defaultdict
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_llm.cli.main import main

CONFIGS = Path(__file__).parents[1] / "configs"
SGD = {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9}, "schedule": {"name": "constant"}}


def rarely(*values):
    """A case that only the exhaustive suite runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def matrix(*axes, usual):
    """Every combination, of which those that are not `usual` run only in the exhaustive suite."""
    return [case if usual(*case) else rarely(*case) for case in itertools.product(*axes)]


class Curves(Logger):
    name, version = "curves", 0

    def __init__(self):
        super().__init__()
        self.points = defaultdict(dict)

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            self.points[tag][step] = value

    def __getitem__(self, tag):
        return list(self.points[tag].values())


def trainer(**settings):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"accelerator": "cpu", "max_epochs": 1, "gradient_clip_val": 1.0, "num_sanity_val_steps": 0}
    return L.Trainer(**quiet | usual | {"logger": Curves(), "log_every_n_steps": 1} | settings)


def fit(module, data, ckpt_path=None, **settings):
    """Train in a stock Trainer, and give its curves."""
    stock = trainer(**settings)
    stock.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return stock.logger


def assert_same_run(curves, model, expected, expected_model):
    losses, norms = expected
    assert curves["train/loss"] == pytest.approx(losses, abs=2e-5)
    assert curves["train/grad_norm"] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=1e-5, check_device=False)


def command(line):
    """Run a command in this process, and give its exit code."""
    return main(shlex.split(line))


def board(folder):
    """A run folder's TensorBoard scalars, as {tag: {step: value}}."""
    events = EventAccumulator(f"{folder}/tensorboard", size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(folder):
    return load_file(f"{folder}/model/model.safetensors")


def assert_same_folders(folder, expected, loss=2e-5, norm=2e-4):
    """Two run folders hold the same curves and the same model."""
    found, wanted = board(folder), board(expected)
    assert found.keys() == wanted.keys()
    for tag, tolerance in (("train/loss", loss), ("val/loss", loss), ("train/grad_norm", norm)):
        assert found[tag] == pytest.approx(wanted[tag], abs=tolerance, rel=0), tag
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=loss)
