import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.ranks import on_ranks
from tests.running import CONFIGS, assert_same_folders, board, command, matrix, rarely, weights
from tests.strategies import probes
from tests.strategies.runs import alone, line, overlay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rows", "pairs")]

STRATEGIES = ["ddp", "fsdp", "zero2", "zero3"]
TUNINGS = ["full", "lora"]
INTO = "--trainer.default_root_dir run"
ADAMW = "--model.optimizer '{lr: 0.01, eps: 0.001, weight_decay: 0.1}' --model.schedule.name constant"


def assert_as_alone(arguments, strategy, ranks=2):
    printed = on_ranks(ranks, f"{arguments} {strategy} {INTO}")
    shutil.rmtree("cache/reference", ignore_errors=True)
    assert_same_folders("run", alone(arguments))
    return printed


@pytest.mark.parametrize(
    ("strategy", "objective", "tuning"),
    matrix(STRATEGIES, ["sft", "dpo"], TUNINGS, usual=lambda _, *run: run in [("sft", "full"), ("dpo", "lora")]),
)
def test_two_ranks_give_one_process_s_run_and_speak_once(strategy, objective, tuning, llama):
    printed = assert_as_alone(line(llama, objective, tuning), overlay(strategy))

    assert printed.count("step 4/4") == 1
    assert Path("rank-1.log").read_text() == ""
    assert printed.lower().count("warn") == printed.count("also occur in training") == 1


@pytest.mark.parametrize(
    ("objective", "tuning", "more"),
    [
        ("dpo", "full", ""),
        rarely("sft", "rotation", ""),
        ("dpo", "rotation", "--model.tuning.quantize_inactive true"),
        ("sft", "slices", ""),
        rarely("dpo", "slices", "--model.tuning.quantize_inactive true"),
        rarely("sft", "lora", "--model.tuning.quantize int4"),
    ],
)
def test_so_do_three_under_ddp_with_any_tuning(objective, tuning, more, llama):
    assert_as_alone(f"{line(llama, objective, tuning)} {more}", "", ranks=3)


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [
        (4, f"{overlay('fsdp')} --trainer.strategy.shard_size 2"),
        rarely(3, "--trainer.strategy fsdp_cpu_offload"),
        rarely(2, "--trainer.strategy deepspeed_stage_1"),
        rarely(2, "--trainer.strategy deepspeed_stage_2_offload"),
        (3, "--trainer.strategy deepspeed_stage_3_offload"),
        rarely(2, f"{overlay('zero2')} --trainer.strategy.config {CONFIGS}/deepspeed/zero2.json"),
    ],
    ids=["hybrid", "fsdp offload", "zero1", "zero2 offload", "zero3 offload", "json"],
)
def test_so_do_hybrid_sharding_offload_and_a_json_file(ranks, strategy, llama):
    assert_as_alone(line(llama, optimizer=ADAMW), strategy, ranks)


@pytest.mark.parametrize(
    ("strategy", "family"),
    matrix(
        ["fsdp", "zero3"],
        ["gemma2", "qwen3_moe", "bloom"],
        usual=lambda *case: case in [("fsdp", "bloom"), ("zero3", "qwen3_moe")],
    ),
)
def test_so_do_bf16_files_experts_and_the_plain_path_with_another_reference(strategy, family):
    tiny.saved("model", family)
    tiny.model(family).bfloat16().save_pretrained("model")
    more = f"--model.reference {tiny.saved('other', seed=1)} --model.gradient_checkpointing true"

    assert_as_alone(f"{line('model', 'dpo')} {more}", overlay(strategy))


@pytest.mark.parametrize("strategy", [rarely("fsdp"), "zero3", rarely("tensor")])
def test_so_do_added_tokens_under_lora(strategy, llama):
    assert_as_alone(f"{line(llama, tuning='lora')} --model.added_tokens [red,sky,is,not,why]", overlay(strategy))


@pytest.mark.parametrize(
    ("strategy", "tuning"), matrix(STRATEGIES[1:], TUNINGS, usual=lambda *case: case == ("zero3", "full"))
)
def test_bf16_stays_near_one_process_and_keeps_fp32_masters(strategy, tuning, llama):
    arguments = f"{line(llama, tuning=tuning)} --trainer.precision bf16-mixed"

    on_ranks(2, f"{arguments} {overlay(strategy)} {INTO}")

    assert_same_folders("run", alone(arguments), loss=0.02, norm=0.05)
    trained = load_file("run/adapter/adapter_model.safetensors") if tuning == "lora" else weights("run")
    assert not any(one.equal(one.bfloat16().float()) for one in trained.values())


@pytest.mark.exhaustive
def test_so_does_a_compiled_model_under_fsdp(llama):
    arguments = f"{line(llama)} {overlay('fsdp')} --trainer.devices 2 --model.compile true {INTO}"
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "0", "TORCHINDUCTOR_CACHE_DIR": str(Path("kernels").resolve())}

    subprocess.run([sys.executable, "-m", "lit_llm", *shlex.split(arguments)], env=environment, check=True)

    assert list(Path("kernels").rglob("*.so"))
    assert_same_folders("run", alone(line(llama)))


def test_fsdp_trains_adapters_in_bf16_after_a_reference_pass_without_them(llama):
    on_ranks(2, f"{line(llama, 'dpo', 'lora')} --trainer.precision bf16-mixed {overlay('fsdp')} {INTO}")

    assert board("run")["train/reward_margin"][1] == 0 < board("run")["val/reward_margin"][4]


@pytest.mark.parametrize(
    ("strategy", "tuning"),
    matrix(STRATEGIES, TUNINGS, usual=lambda *case: case in [("fsdp", "full"), ("zero2", "full")]),
)
def test_a_run_resumes_on_the_same_ranks_exactly_and_on_others_up_to_rounding(strategy, tuning, llama):
    arguments, spread = line(llama, "dpo", tuning, ADAMW), overlay(strategy)
    on_ranks(2, f"{arguments} {spread} --checkpoint.every_n_steps 1 --checkpoint.keep 9 {INTO}")
    resume = "--ckpt_path run/checkpoints/step-000002.ckpt"

    on_ranks(2, f"{arguments} {spread} {resume} --trainer.default_root_dir same")
    alone(f"{arguments} {resume} --trainer.max_steps 3", "moved")
    on_ranks(3, f"{arguments} {spread} --ckpt_path last --trainer.default_root_dir moved")

    torch.testing.assert_close(weights("same"), weights("run"), rtol=0, atol=0)
    torch.testing.assert_close(weights("moved"), weights("run"), rtol=0, atol=2e-5)
    assert Path("run/checkpoints/last.ckpt").is_dir() == (strategy != "ddp")


def test_a_sharded_resume_records_the_settings_that_it_went_on_with(llama):
    alone(f"{line(llama)} --trainer.max_steps 1", "run")

    on_ranks(2, f"{line(llama)} {overlay('fsdp')} --model.optimizer.lr 0.375 --ckpt_path last {INTO}")

    for file in ("config.yaml", "model/README.md"):
        assert "lr: 0.375" in Path("run", file).read_text()


@pytest.mark.parametrize("strategy", ["fsdp", rarely("zero2"), rarely("zero3")])
def test_a_sharded_checkpoint_is_validated_and_exported_by_one_process_or_by_several(strategy, llama, capsys):
    arguments, ask = line(llama), "--validation.prompts [why] --validation.max_new_tokens 4"
    answers = on_ranks(2, f"{arguments} {overlay(strategy)} {ask} {INTO}").partition("> why\n")[2].partition("\n")[0]
    validate = f"{arguments.replace('fit', 'validate', 1)} --ckpt_path run/checkpoints/last.ckpt"

    assert command(f"{validate} {ask}") == command("export run/checkpoints/last.ckpt again/model") == 0

    here = capsys.readouterr().out
    for printed in (here, on_ranks(2, f"{validate} {overlay(strategy)}")):
        assert float(printed.partition("val/loss")[2].split()[0]) == pytest.approx(
            board("run")["val/loss"][4], abs=2e-6
        )
    assert f"> why\n{answers}\n" in here
    torch.testing.assert_close(weights("again"), weights("run"), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["FSDP", "ZeRO"])
def test_in_a_stock_trainer_no_rank_ever_has_the_whole_model_on_its_device(strategy):
    on_ranks(2, partial(probes.never_whole, strategy, tiny.saved("model", num_hidden_layers=24)))

    assert Path("exported/model.safetensors").exists()


@pytest.mark.parametrize("rotating", [False, True])
def test_ddp_reduces_once_a_step_and_only_what_trains(rotating, llama):
    on_ranks(2, partial(probes.reduces_once, llama, rotating))


def test_an_exchange_under_ddp_needs_no_garbage_collection(llama):
    on_ranks(2, partial(probes.exchanges_without_collecting, llama))


@pytest.mark.parametrize("precision", ["bf16-mixed", rarely("32-true")])
def test_lightnings_own_ddp_holds_one_copy_of_the_gradients(precision, llama):
    on_ranks(2, partial(probes.holds_one_gradient, llama, precision, "ddp"))
