import shutil
from functools import partial

import pytest
import torch

from tests import tiny
from tests.ranks import on_ranks
from tests.running import assert_same_folders, board, command, matrix, rarely, weights
from tests.strategies import probes
from tests.strategies.runs import alone, line, overlay

pytestmark = pytest.mark.usefixtures("rows", "pairs")

BALANCED = "--model.router_aux_loss 0.05"


@pytest.fixture(scope="module")
def models(tmp_path_factory, llama):
    return {"llama": llama, "moe": f"{tiny.saved(tmp_path_factory.mktemp('moe'), 'qwen3_moe')} {BALANCED}"}


def sized(**sizes):
    return "--trainer.strategy ModelParallel " + " ".join(f"--trainer.strategy.{k} {v}" for k, v in sizes.items())


def assert_as_alone(arguments, strategy, ranks):
    on_ranks(ranks, f"{arguments} {strategy} --trainer.default_root_dir run")
    shutil.rmtree("cache/reference", ignore_errors=True)
    assert_same_folders("run", alone(arguments))
    for tag in board("run").keys() & {"experts/most_load", "train/router_loss", "train/token_accuracy"}:
        assert board("run")[tag] == pytest.approx(board("alone")[tag], abs=1e-5)


RUNS = [("sft", "full"), ("dpo", "full"), ("dpo", "lora")]
KINDS = [(kind, name) for kind in ("tensor", "context", "pipeline") for name in ("llama", "moe")] + [("expert", "moe")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "run"),
    matrix(KINDS, RUNS, usual=lambda layout, run: run == {"llama": RUNS[0], "moe": RUNS[2]}[layout[1]]),
    ids="-".join,
)
def test_each_kind_on_two_ranks_gives_one_process_s_run(layout, run, models):
    (kind, name), (objective, tuning) = layout, run
    assert_as_alone(line(models[name], objective, tuning), overlay(kind), 2)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", rarely("dpo")])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("moe", {"tensor": 2, "pipeline": 2}),
        ("llama", {"tensor": 2, "data": 2}),
        ("moe", {"expert": 2, "data": 2}),
        rarely("llama", {"context": 4}),
        rarely("moe", {"context": 2, "pipeline": 2}),
        rarely("moe", {"tensor": 2, "expert": 2}),
        rarely("llama", {"pipeline": 2, "data": 2}),
    ],
    ids=str,
)
def test_so_do_two_kinds_together_on_four(name, sizes, objective, models):
    assert_as_alone(f"{line(models[name], objective)} --model.gradient_checkpointing true", sized(**sizes), 4)


@pytest.mark.slow
def test_a_pipeline_takes_more_passes_than_one_schedule_holds_and_saves_every_stage_s_buffers():
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    folder = tiny.saved("model", "glm4_moe", **tiny.GROUPED, **sizes)
    tiny.write("chats.jsonl", tiny.chats(20))

    assert_as_alone(f"{line(folder)} --data.global_batch_size 19 --data.micro_batch_tokens 1", sized(pipeline=2), 2)

    assert command("export run again") == 0


@pytest.mark.slow
def test_a_run_resumes_from_one_layout_to_another(models):
    arguments = line(models["moe"], "dpo")
    layouts = [sized(tensor=2), sized(pipeline=2), sized(expert=2), "--trainer.strategy zero3"]

    for step, layout in enumerate(layouts, start=1):
        on_ranks(2, f"{arguments} {layout} --trainer.max_steps {step} --ckpt_path last --trainer.default_root_dir run")

    torch.testing.assert_close(weights("run"), weights(alone(arguments)), rtol=0, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor", rarely("expert"), rarely("context"), "pipeline"])
def test_each_rank_holds_its_share_of_the_weights(kind):
    folder = tiny.saved("model", "qwen3_moe", num_hidden_layers=4, moe_intermediate_size=64)

    on_ranks(2, partial(probes.holds_a_share, kind, folder))


@pytest.mark.parametrize(
    ("name", "devices", "sizes", "message"),
    [
        ("llama", 3, {"tensor": 2}, "tensor 2 does not fit 3 devices: use 2, 4, 6, ... devices"),
        ("llama", 4, {"tensor": 4}, "tensor 4 does not divide 2 key-value heads; sizes that would work: 1, 2"),
        (
            "llama",
            3,
            {"context": 3},
            "context 3 does not divide 4 attention heads on a rank; sizes that would work: 1, 2, 4",
        ),
        ("llama", 3, {"pipeline": 3}, "pipeline 3 does not divide 2 layers; sizes that would work: 1, 2"),
        ("llama", 2, {"expert": 2}, "expert 2 needs a mixture of experts"),
        ("moe", 3, {"expert": 3}, "expert 3 does not divide 4 experts on a rank; sizes that would work: 1, 2, 4"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_ones_that_would(name, devices, sizes, message, models, capsys):
    assert command(f"{line(models[name])} {sized(**sizes)} --trainer.devices {devices}") == 1
    assert message in capsys.readouterr().err
