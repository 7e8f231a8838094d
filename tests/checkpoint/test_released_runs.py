"""Run folders that 0.1.0 wrote resume and export as they did then. See the README beside them."""

import json
import shutil
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.ranks import on_ranks
from tests.running import board, command

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1-runs"
SHARDED = ["fsdp", "zero3", "tensor-parallel"]
IN_FP32 = ["full", "lora", "dpo-full", "dpo-named-reference", "early-stopping", "rotation-int8"]
IN_FP32 += ["lora-qwen3_5", "lora-moe", *SHARDED]
FP32_TOLERANCE = 2e-5


@pytest.fixture(autouse=True)
def released_files():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def resume(name):
    """The command that the stopped run printed."""
    return f"fit --trainer.default_root_dir stopped/{name} --ckpt_path last"


def weights_in(export):
    model = AutoModelForCausalLM.from_pretrained(export)
    return {name: weight.detach() for name, weight in model.named_parameters()}


def recorded_weights(name):
    return load_file(f"expected/{name}.safetensors")


def recorded_curves(name):
    curves = json.loads(Path(f"expected/{name}.json").read_text())
    return {tag: {int(step): value for step, value in points.items()} for tag, points in curves.items()}


def assert_ended_as_the_unbroken_run(name):
    curves = board(f"stopped/{name}")
    for tag, points in recorded_curves(name).items():
        assert curves[tag] == pytest.approx(points, abs=FP32_TOLERANCE), f"{name}: {tag}"
    expected = recorded_weights(f"{name}.final")
    torch.testing.assert_close(weights_in(f"stopped/{name}/model"), expected, rtol=0, atol=FP32_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_FP32)
def test_a_stopped_run_resumes_on_one_process_to_the_unbroken_run(name):
    one_process = "--trainer.strategy auto --trainer.devices 1" if name in SHARDED else ""

    assert command(f"{resume(name)} {one_process}") == 0

    assert_ended_as_the_unbroken_run(name)


def run_in_turn(lines):
    for line in lines:
        assert command(line) == 0, line


@pytest.mark.slow
def test_sharded_runs_resume_under_their_own_strategies():
    on_ranks(2, partial(run_in_turn, [resume(name) for name in SHARDED]))

    for name in SHARDED:
        assert Path(f"stopped/{name}/checkpoints/step-000006.ckpt").is_dir()
        assert_ended_as_the_unbroken_run(name)


@pytest.mark.parametrize("name", [*IN_FP32, "bf16-mixed"])
def test_a_stopped_run_exports_the_weights_that_it_did(name):
    assert command(f"export stopped/{name} exported") == 0

    merge_rounding = 1e-6 if "lora" in name or name == "dpo-named-reference" else 0
    torch.testing.assert_close(weights_in("exported"), recorded_weights(f"{name}.stopped"), rtol=0, atol=merge_rounding)


def test_a_run_on_the_text_model_alone_exports_the_shipped_class():
    assert command("export stopped/lora-qwen3_5 exported") == 0

    assert load_file("exported/model.safetensors").keys() == load_file("qwen3_5/model.safetensors").keys()
    assert json.loads(Path("exported/config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]


@pytest.mark.slow
def test_a_run_keeps_its_lora_targets_when_it_is_sharded_and_when_it_resumes_again():
    on_ranks(2, f"{resume('lora-moe')} --trainer.strategy fsdp")

    assert_ended_as_the_unbroken_run("lora-moe")
    assert command(f"{resume('lora-moe')} --trainer.strategy auto --trainer.devices 1 --trainer.max_steps 7") == 0
    assert any("mlp.gate.lora_B" in name for name in load_file("stopped/lora-moe/adapter/adapter_model.safetensors"))


def losses_of(curves):
    return {(tag, step): loss for tag in ("train/loss", "val/loss") for step, loss in curves[tag].items()}


def distance(first, second):
    """The Euclidean distance between two sets of weights."""
    assert first.keys() == second.keys()
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


def test_a_bf16_run_resumes_to_the_unbroken_run_within_the_rounding_of_bf16():
    losses = losses_of(recorded_curves("bf16-mixed"))
    fp32_losses = losses_of(recorded_curves("full"))
    loss_rounding = max(abs(losses[point] - fp32_losses[point]) for point in losses)
    weights = recorded_weights("bf16-mixed.final")
    weight_rounding = distance(weights, recorded_weights("bf16-mixed.in-fp32.final"))

    assert command(resume("bf16-mixed")) == 0

    # Two ways of rounding that are each this far from fp32 are at most twice as far from each other.
    assert losses_of(board("stopped/bf16-mixed")) == pytest.approx(losses, abs=2 * loss_rounding)
    assert distance(weights_in("stopped/bf16-mixed/model"), weights) <= 2 * weight_rounding


class SaveBeforeAnyStep(L.Callback):
    def on_train_start(self, trainer, pl_module):
        trainer.save_checkpoint("as-loaded.ckpt", weights_only=False)


def test_a_bf16_run_loads_its_fp32_masters_and_moments_exactly():
    released = torch.load("stopped/bf16-mixed/checkpoints/last.ckpt")

    assert command(f"{resume('bf16-mixed')} --trainer.callbacks+={__name__}.SaveBeforeAnyStep") == 0

    loaded = torch.load("as-loaded.ckpt")
    moments = released["optimizer_states"][0]["state"]
    assert moments
    torch.testing.assert_close(loaded["state_dict"], released["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["optimizer_states"][0]["state"], moments, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lora", "lora-moe"])
def test_a_stopped_lora_run_exports_an_adapter_for_peft(name):
    base = AutoModelForCausalLM.from_pretrained("qwen3_moe" if name == "lora-moe" else "llama")

    assert command(f"export stopped/{name} adapter --adapter") == 0

    merged = PeftModel.from_pretrained(base, "adapter").merge_and_unload()
    torch.testing.assert_close(dict(merged.named_parameters()), recorded_weights(f"{name}.stopped"), rtol=0, atol=1e-6)


def test_a_finished_run_answers_a_prompt_and_trains_further(capsys):
    assert command("generate finished/lora why --max_new_tokens 4") == 0
    assert capsys.readouterr().out.strip()

    assert command("fit --trainer.default_root_dir finished/lora --ckpt_path last --trainer.max_steps 7") == 0

    losses = board("finished/lora")["train/loss"]
    assert losses.pop(7) < losses[1]
    assert losses == recorded_curves("lora")["train/loss"]


def test_a_correction_that_changes_a_stopped_run_is_named_with_the_setting_that_lets_it_go_on(capsys):
    rows = [json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()]
    for row in rows:
        row["messages"][-1]["loss"] = len(row["messages"]) < 4  # which 0.1.0 ignored
    tiny.write("chats.jsonl", rows)

    assert command(resume("full")) == 1
    said = " ".join(capsys.readouterr().err.split())
    assert "now loss marks on turns are obeyed" in said and "--data.legacy_rows true" in said

    assert command(f"{resume('full')} --data.legacy_rows true") == 0
    assert_ended_as_the_unbroken_run("full")
