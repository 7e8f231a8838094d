"""Whole runs on a CUDA device, each against the same run on the CPU."""

import shlex
import subprocess
import sys

import pytest
import torch

from lit_llm import LoRA, SFTData, SFTModule
from tests import families
from tests.ranks import free_port
from tests.running import assert_same_folders, board, command, fit, weights
from tests.strategies.runs import OBJECTIVES, TUNINGS, alone, line

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("rows", "pairs", "feedback")]

IN_FP32 = "--trainer.accelerator cuda --trainer.devices 1 --trainer.precision 32-true"
IN_BF16 = "--trainer.accelerator cuda --trainer.devices 1 --trainer.precision bf16-mixed"
BF16_ERROR = 0.02  # relative
ADAMW = "--model.optimizer.lr 1e-3"


def assert_close_curves(folder, expected):
    found, wanted = board(folder), board(expected)
    for tag in ("train/loss", "val/loss"):
        assert found[tag] == pytest.approx(wanted[tag], rel=BF16_ERROR), tag
    assert found["train/grad_norm"] == pytest.approx(wanted["train/grad_norm"], rel=5 * BF16_ERROR)


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_run_is_the_same_as_on_the_cpu(objective, tuning, llama):
    arguments = line(llama, objective, tuning)

    expected = alone(arguments)

    assert_same_folders(alone(f"{arguments} {IN_FP32}", "fp32"), expected)
    assert_close_curves(alone(f"{arguments} {IN_BF16}", "bf16"), expected)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_a_deterministic_run_resumes_exactly(tuning, llama):
    settings = f"{IN_BF16} --trainer.deterministic true --model.schedule.name constant"
    arguments = f"{line(llama, tuning=tuning, optimizer=ADAMW)} {settings}"
    try:
        unbroken = alone(f"{arguments} --trainer.max_steps 4")
        alone(f"{arguments} --trainer.max_steps 2", "resumed")
        alone(f"{arguments} --trainer.max_steps 4 --ckpt_path last", "resumed")
    finally:
        torch.use_deterministic_algorithms(False)

    torch.testing.assert_close(weights("resumed"), weights(unbroken), rtol=0, atol=0)


def test_a_run_from_a_gpu_goes_on_on_the_cpu(llama):
    arguments = line(llama)

    alone(f"{arguments} {IN_FP32} --trainer.max_steps 2", "moved")
    alone(f"{arguments} --trainer.precision 32-true --ckpt_path last", "moved")

    torch.testing.assert_close(weights("moved"), weights(alone(arguments)), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        "--model.gradient_checkpointing true",
        "--model.compile true",
        "--model.optimizer.name adamw_8bit",
        "--trainer.precision 16-mixed",
        "--data.micro_batch_tokens 128",
    ],
)
def test_a_setting_for_speed_or_memory_keeps_the_curves(settings, llama):
    arguments = line(llama, optimizer=ADAMW)

    assert_close_curves(alone(f"{arguments} {IN_BF16} {settings}", "cuda"), alone(arguments))


@pytest.mark.parametrize(
    ("strategy", "objective", "tuning"),
    [
        ("ddp", "sft", "full"),
        ("ddp", "dpo", "rotation"),
        ("fsdp", "sft", "full"),
        ("fsdp", "dpo", "lora"),
        ("fsdp_cpu_offload", "dpo", "full"),
        ("zero2", "sft", "full"),
        ("zero3", "dpo", "full"),
    ],
)
def test_a_strategy_on_one_rank_of_nccl_keeps_the_curves(strategy, objective, tuning, llama, monkeypatch):
    """NCCL refuses two ranks on one GPU. One rank still casts, gathers and reduces as several do."""
    if strategy.startswith("zero"):
        pytest.importorskip("deepspeed")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    arguments = line(llama, objective, tuning)
    on_cuda = f"{arguments} {IN_BF16} --trainer.strategy {strategy} --trainer.default_root_dir cuda"

    subprocess.run([sys.executable, "-m", "lit_llm", *shlex.split(on_cuda)], check=True, timeout=200)

    assert_close_curves("cuda", alone(arguments))


def test_a_run_is_scored_again_and_answers_rows(llama):
    folder = alone(f"{line(llama, tuning='lora')} {IN_BF16}")

    assert command(f"validate --config {folder}/config.yaml --ckpt_path last") == 0
    assert command(f"evaluate {folder}") == 0


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_trains_in_bf16_on_the_path_that_it_takes_on_the_cpu(family):
    base = families.saved("base", family)

    def trained(**settings):
        module = SFTModule(base, tuning=LoRA(), optimizer={"lr": 0.01}, schedule={"name": "constant"})
        data = SFTData("chats.jsonl", micro_batch_tokens=1024)
        return module, fit(module, data, max_epochs=2, **settings)["train/loss"]

    on_cpu, expected = trained()
    on_cuda, losses = trained(accelerator="cuda", devices=1, precision="bf16-mixed")

    assert losses == pytest.approx(expected, rel=BF16_ERROR)
    assert losses[1] < losses[0]
    assert on_cuda.supports_trees == on_cpu.supports_trees, on_cuda.policy_forward.reason
    failed_checks = [
        line for line in on_cuda.policy_forward.fallbacks if "with them" in line or "with the flash" in line
    ]
    assert not failed_checks
