"""ORPO and KTO give one process's run under every strategy and tuning, and after a resume."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.ranks import on_ranks
from tests.running import assert_same_folders, board, matrix, rarely, weights
from tests.strategies.runs import alone, line, overlay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pairs", "feedback")]

STRATEGIES = ["ddp", "fsdp", "zero2", "zero3", "tensor", "context", "pipeline"]
USUAL = [("fsdp", "orpo", "full"), ("fsdp", "kto", "full"), ("zero3", "kto", "lora"), ("pipeline", "kto", "full")]


def assert_as_alone(arguments, strategy):
    on_ranks(2, f"{arguments} {overlay(strategy)} --trainer.default_root_dir run")
    assert Path("rank-1.log").read_text() == ""
    shutil.rmtree("cache/reference", ignore_errors=True)
    assert_same_folders("run", alone(arguments))
    found, expected = board("run"), board("alone")
    for tag in expected.keys() & {"train/kl", "val/kl", "train/reward_margin", "val/reward_margin"}:
        assert found[tag] == pytest.approx(expected[tag], abs=2e-4), tag


@pytest.mark.parametrize(
    ("strategy", "objective", "tuning"),
    matrix(STRATEGIES, ["orpo", "kto"], ["full", "lora"], usual=lambda *case: case in USUAL),
)
def test_two_ranks_give_one_process_s_run(strategy, objective, tuning, llama):
    assert_as_alone(line(llama, objective, tuning), strategy)


@pytest.mark.parametrize(
    ("strategy", "objective", "tuning", "more"),
    [
        ("ddp", "kto", "rotation", "--model.tuning.quantize_inactive true"),
        rarely("ddp", "orpo", "rotation", ""),
        rarely("fsdp", "kto", "lora", "--model.tuning.quantize int4"),
    ],
)
def test_so_do_rotation_and_a_quantised_base(strategy, objective, tuning, more, llama):
    assert_as_alone(f"{line(llama, objective, tuning)} {more}", strategy)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "family", "more"), [("expert", "qwen3_moe", "--model.router_aux_loss 0.05"), ("fsdp", "bloom", "")]
)
def test_so_does_kto_on_experts_and_on_the_plain_path(strategy, family, more):
    assert_as_alone(f"{line(tiny.saved('model', family), 'kto')} {more}", strategy)


@pytest.mark.parametrize("objective", ["orpo", "kto"])
def test_a_resumed_run_is_the_unbroken_one_even_with_no_cache(objective, llama, capsys):
    arguments = f"{line(llama, objective)} --trainer.max_epochs 2"
    alone(f"{arguments} --checkpoint.every_n_steps 2 --checkpoint.keep 9", "run")
    shutil.rmtree("cache")
    capsys.readouterr()

    alone(f"{arguments} --ckpt_path run/checkpoints/step-000002.ckpt", "resumed")

    torch.testing.assert_close(weights("resumed"), weights("run"), rtol=0, atol=0)
    assert "Computing the reference" not in capsys.readouterr().err


@pytest.mark.parametrize("objective", [rarely("orpo"), "kto"])
def test_rotation_under_fsdp_is_refused_by_check(objective, llama, check):
    arguments = line(llama, objective, "rotation").removeprefix("fit")

    (problem,) = check(f"{arguments} {overlay('fsdp')} --trainer.devices 2")["problems"]

    assert "Rotation cannot run under fsdp" in problem
