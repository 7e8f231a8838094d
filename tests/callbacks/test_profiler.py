import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_llm import SFTData, SFTModule, UserError
from lit_llm.callbacks.profiler import ProfileOptions, Profiler
from tests.running import fit, trainer


def profiled(llama, options, *callbacks, **settings):
    data = SFTData("chats.jsonl", global_batch_size=2)
    return fit(SFTModule(llama), data, callbacks=[Profiler("profile", options), *callbacks], **settings)


def written():
    return sorted(path.name for path in Path("profile").iterdir())


def events(name):
    return json.loads(Path("profile", name).read_text())["traceEvents"]


def optimizer_steps(name):
    return sum(event["name"].startswith("Optimizer.step") for event in events(name))


@pytest.mark.slow
def test_each_stretch_of_steps_gets_a_trace_and_a_summary(llama, rows, capfd):
    profiled(llama, ProfileOptions(steps=[4, 1, 3, 5], shapes=True, memory=True), max_steps=4)

    assert written() == [f"rank-0-{steps}.{kind}" for steps in ("step-1", "steps-3-4") for kind in ("json", "txt")]
    assert (optimizer_steps("rank-0-step-1.json"), optimizer_steps("rank-0-steps-3-4.json")) == (1, 2)
    summary = Path("profile/rank-0-step-1.txt").read_text()
    assert "aten::mm" in summary and "Input Shapes" in summary and "CPU Mem" in summary
    printed = capfd.readouterr().err
    assert "profile/rank-0-steps-3-4.json" in printed and "profile.steps [5] will not be recorded" in printed


def test_a_step_that_fails_leaves_its_trace(llama, rows):
    failing = LambdaCallback(on_before_backward=lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        profiled(llama, ProfileOptions(steps=1, stacks=True), failing)

    assert any(event.get("cat") == "python_function" for event in events("rank-0-step-1.json"))


def test_a_trace_that_cannot_be_written_stops_nothing(llama, rows, capfd):
    Path("profile").write_text("in the way")

    curves = profiled(llama, ProfileOptions(steps=1), max_steps=2)

    assert len(curves["train/loss"]) == 2 and "was not written" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"steps": [0, 1]}, {}, "count from 1"),
        ({"steps": 1, "ranks": []}, {}, "one or more ranks"),
        ({"ranks": [0, 1]}, {}, "no steps to record"),
        ({"steps": 1, "ranks": [0, 1]}, {}, "profile.ranks has 1, but the run has 1 rank"),
        ({"steps": 1}, {"profiler": "pytorch"}, "drop one"),
    ],
)
def test_bad_options_are_refused(options, settings, message):
    with pytest.raises(UserError, match=message):
        Profiler("profile", options).setup(trainer(**settings), None, "fit")


@pytest.mark.slow
def test_only_the_chosen_rank_records(llama, rows):
    strategy = "ddp_spawn" if torch.cuda.is_available() else "ddp_fork"  # which spares the ranks their imports
    profiled(llama, ProfileOptions(steps=2, ranks=1), devices=2, strategy=strategy, max_steps=2)

    assert written() == ["rank-1-step-2.json", "rank-1-step-2.txt"]
    assert optimizer_steps("rank-1-step-2.json") == 1


@pytest.mark.gpu
def test_a_trace_on_a_card_has_its_kernels(llama, rows):
    profiled(llama, ProfileOptions(steps=2), accelerator="cuda", devices=1, max_steps=2)

    assert any(event.get("cat") == "kernel" for event in events("rank-0-step-2.json"))
