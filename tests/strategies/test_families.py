"""Models with towers, recurrent layers, shared keys or stacked experts, under each strategy and tuning."""

import shutil

import pytest

from tests import families
from tests.ranks import on_ranks
from tests.running import assert_same_folders, matrix, rarely
from tests.strategies.runs import alone, line, overlay

pytestmark = pytest.mark.usefixtures("rows", "pairs")

FAMILIES = ["Qwen3.5 MoE", "Gemma 4 E2B, E4B", "Nemotron-H", "gpt-oss"]
RUNS = {"sft-full": ("sft", "full"), "dpo-lora": ("dpo", "lora")}
CHECKPOINTING = "--model.gradient_checkpointing true"
# Rotation quantises trained weights, and a weight's last bit can decide its int8 value.
# A sum of two rows' gradients has the same bits in either order.
TWO_TERMS = "--data.global_batch_size 2 --data.micro_batch_tokens 1"


def assert_as_alone(arguments, strategy):
    on_ranks(2, f"{arguments} {strategy} --trainer.default_root_dir run")
    shutil.rmtree("cache/reference", ignore_errors=True)
    assert_same_folders("run", alone(arguments))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "strategy", "run"),
    matrix(
        FAMILIES,
        ["ddp", "fsdp", "zero2", "zero3"],
        RUNS,
        usual=lambda *case: case in [("Gemma 4 E2B, E4B", "ddp", "sft-full"), ("Qwen3.5 MoE", "zero3", "dpo-lora")],
    ),
)
def test_two_ranks_give_one_process_s_run(family, strategy, run):
    assert_as_alone(f"{line(families.saved('model', family), *RUNS[run])} {CHECKPOINTING}", overlay(strategy))


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.parametrize("family", ["Llama 4", "DeepSeek-V4", "GLM-5", "Llama 3.2 Vision", "LLaVA-NeXT"])
def test_so_do_models_with_weights_that_text_gives_no_gradient(family, strategy):
    assert_as_alone(line(families.saved("model", family)), overlay(strategy))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "tuning",
    [
        f"--model.tuning Rotation --model.tuning.every_n_steps 1 --model.tuning.quantize_inactive true {TWO_TERMS}",
        "--model.tuning LoRA --model.tuning.quantize int4",
    ],
    ids=["rotation", "qlora"],
)
def test_so_do_the_tunings_that_quantise(family, tuning):
    assert_as_alone(f"{line(families.saved('model', family))} {tuning}", overlay("ddp"))


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(rarely("Qwen3.5 MoE", kind) for kind in ("tensor", "expert", "pipeline")),
        *(rarely("Gemma 4 E2B, E4B", kind) for kind in ("tensor", "context")),
        *(rarely("Gemma 4 MoE", kind) for kind in ("tensor", "expert", "pipeline")),
        *(rarely("Nemotron-H", kind) for kind in ("tensor", "expert")),
        *(rarely("gpt-oss", kind) for kind in ("expert", "context", "pipeline")),
        rarely("LFM2", "tensor"),
    ],
)
def test_so_does_each_kind_of_model_parallelism_that_is_not_refused(family, kind, run):
    assert_as_alone(line(families.saved("model", family), *RUNS[run]), overlay(kind))


@pytest.mark.parametrize(
    ("family", "kind", "reason"),
    [
        ("Qwen3.5", "context", "its recurrent layers need all of a sequence's tokens"),
        ("Gemma 4 E2B, E4B", "pipeline", "use the keys and values of earlier ones"),
        ("GLM-5", "expert", "needs the fast path, and it has layers of type indexed_attention"),
    ],
)
def test_model_parallelism_that_cannot_work_is_refused_before_any_weight_is_loaded(family, kind, reason, check):
    arguments = line(families.saved("model", family)).removeprefix("fit")

    (problem,) = check(f"{arguments} {overlay(kind)} --trainer.devices 2")["problems"]

    assert reason in problem and families.shipped_class(family).__name__ in problem
