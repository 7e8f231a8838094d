"""A local Ray, which lit-llm itself keeps on loopback."""

import os
from pathlib import Path

import pytest
import torch

from tests import ranks, tiny
from tests.running import CONFIGS, board, weights
from tests.strategies.runs import SGD, alone, line

pytestmark = pytest.mark.slow

INSTRUCTIONS = [
    ("Name the capital of France.", "", "The capital of France is Paris."),
    ("Translate the sentence into Spanish.", "Good morning.", "Buenos días."),
    ("List the first five even numbers.", "", "The first five even numbers are 2, 4, 6, 8 and 10."),
    (
        "Explain what photosynthesis is.",
        "",
        "Photosynthesis is the process by which plants use sunlight, water and carbon dioxide to make food.",
    ),
    ("Rewrite the sentence in the past tense.", "She walks to school.", "She walked to school."),
    (
        "Give a tip for staying healthy.",
        "",
        "Eat a balanced diet with plenty of fruits and vegetables, and exercise regularly.",
    ),
]


def run(arguments, **variables):
    (code,) = ranks.finish([ranks.start(arguments, **variables)], seconds=600)
    return code, Path("process.log").read_text()


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("ray-lora-ddp", ""),
        ("ray-zero2-packed", "--data.global_batch_tokens 256"),
        pytest.param(
            "ray-zero2-packed",
            "--data.global_batch_tokens 512 --trainer.accumulate_grad_batches 2",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_the_recipes_train_the_real_model_on_two_workers(recipe, more):
    rows = [dict(zip(("instruction", "input", "output"), row, strict=True)) for row in INSTRUCTIONS * 6]
    arguments = f"--config {CONFIGS}/{recipe}.yaml --data.sources {tiny.write('alpaca.jsonl', rows)} {more}"

    code, said = run(
        f"fit {arguments} --trainer.default_root_dir run --trainer.enable_checkpointing false --export.compare false"
    )

    assert code == 0, said
    losses = list(board("run")["train/loss"].values())
    assert len(losses) == 2 and sum(losses) / 2 < 2.3
    assert "2 x CPU" in said and Path("run/model/model.safetensors").exists()


@pytest.mark.exhaustive
def test_distillation_on_two_workers_gives_one_process_s_weights(llama, rows):
    arguments = f"fit --model DistillModule --model.pretrained {llama} --model.teacher {tiny.saved('teacher', seed=1)}"
    arguments += f" {SGD} --data.sources chats.jsonl --data.global_batch_size 4 --trainer.accelerator cpu"

    code, said = run(f"{arguments} --ray.num_workers 2 --trainer.default_root_dir run")

    assert code == 0, said
    torch.testing.assert_close(weights("run"), weights(alone(arguments)), rtol=0, atol=2e-5)


FAULTS = """
import os, pathlib, signal, lightning, lit_llm
class Death(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3 and trainer.global_rank == 1 and not pathlib.Path('died').exists():
            pathlib.Path('died').touch()
            os.kill(os.getpid(), signal.SIGKILL)
class Refusal(lightning.Callback):
    def on_train_start(self, trainer, *_):
        if trainer.global_rank == 1:
            raise lit_llm.UserError('the second worker declines')
"""


def with_fault(name, llama):
    Path("faults.py").write_text(FAULTS)
    ray = "--ray.num_workers 2 --ray.storage_path shared"
    ray += f" --trainer.default_root_dir run --trainer.callbacks faults.{name}"
    return run(
        f"{line(llama)} {ray} --checkpoint.every_n_steps 2",
        PYTHONPATH=f"{Path.cwd()}:{os.environ.get('PYTHONPATH', '')}",
    )


def test_a_run_whose_worker_is_killed_ends_with_the_unbroken_run_s_weights(llama, rows):
    code, said = with_fault("Death", llama)

    assert code == 0, said
    assert Path("died").exists() and "resuming after step 2" in said
    torch.testing.assert_close(weights("shared/run"), weights(alone(line(llama))), rtol=0, atol=2e-5)


@pytest.mark.exhaustive
def test_a_user_s_error_on_a_worker_is_told_and_not_tried_again(llama, rows):
    code, said = with_fault("Refusal", llama)

    assert code == 1
    assert said.endswith("Error: the second worker declines\n") and "going on" not in said
