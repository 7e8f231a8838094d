"""The GPU suite's verdict, on made-up figures."""

import json
from pathlib import Path

import pytest
from gpu_suite import verdict
from gpu_suite.runner import NOT_STARTED

from lit_llm.forecast import gpus

H100 = {"device": "NVIDIA H100", "cores": 16, "python": "3.12", "versions": {"torch": "2.11"}}
WORK = {"steps": 4, "tokens": 4000, "scored": 3000, "losses": [12.0, 11.0], "memory_gb": 60.0, "settings": "some"}


def run(figures, **changes):
    usual = {"status": "ok", "ended": 1.0, "process_seconds": 90.0, "rehearsal": False, "machine": H100}
    return usual | {"figures": figures} | changes


def ours(seconds=2.0, **changes):
    """A step is a second's work at the GPU's peak."""
    figures = {"seconds_per_step": seconds, "flops": 4e15, "peak_flops": 1e15, "micro_batch_tokens": 5000}
    return run(WORK | figures, **changes)


def theirs(seconds=5.0, machine=H100, **changes):
    return run(WORK | {"seconds_per_step": seconds, "trials": [{}], "sweep_finished": True} | changes, machine=machine)


def test_targets_that_are_met():
    text = verdict.verdict({"sft/lit-llm": ours(), "sft/trl-best": theirs()})

    assert "| lit-llm | 2.000 | 500 | 50.0% |  | 60.0 |" in text
    assert "| trl-best | 5.000 | 200 | 20.0% | 2.50x | 60.0 |" in text
    assert "MFU is 50.0%. The target of 45% is met." in text
    assert "The speed is 2.50x TRL's best. The target of 2x is met." in text


def test_targets_that_are_missed():
    text = verdict.verdict({"sft/lit-llm": ours(2.5), "sft/trl-best": theirs(4.5)})

    assert "MFU is 40.0%. The target of 45% is missed." in text
    assert "The speed is 1.80x TRL's best. The target of 2x is missed." in text


@pytest.mark.parametrize(
    ("rival", "reason"),
    [
        (theirs(sweep_finished=False), "TRL's sweep has not finished"),
        (run(None, status="failed with status 1"), "TRL's sweep has not finished"),
        (theirs(machine=H100 | {"device": "NVIDIA H200"}), "the two ran on different machines"),
        (theirs(tokens=4001), "the counts or the losses differ"),
        (theirs(losses=[12.0, 11.5]), "the counts or the losses differ"),
        (theirs(losses=[12.0, float("nan")]), "the counts or the losses differ"),
    ],
)
def test_an_unfair_race_is_not_judged(rival, reason):
    text = verdict.verdict({"sft/lit-llm": ours(), "sft/trl-best": rival})

    assert f"The speed is not judged: {reason}" in text
    assert "The target of 2x" not in text


def test_a_rehearsal_is_not_judged():
    text = verdict.verdict({"sft/lit-llm": ours(rehearsal=True), "sft/trl-best": theirs()})

    assert "This is a rehearsal" in text
    assert "The target of" not in text


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_a_forecast_stands_beside_its_measurement(gpu):
    forecast = {"path": "tree", "mfu": 0.625, "seconds_per_step": 1.6, "memory_gb": 66.0, "micro_batch_tokens": 4800}

    text = verdict.verdict({"sft/lit-llm": ours(), f"forecast/sft/{gpu}": run(forecast, machine=None)})

    assert "| sft | tree | 1.60 / 2.00 (-20%) | 66.00 / 60.00 (+10%) | 62.5% / 50.0% | 4,800 / 5,000 |" in text
    assert ("Forecast again with --gpu" in text) == (gpu == "A100")


def test_the_latest_run_that_started_is_read_from_the_folders_of_several_calls():
    calls = {"a": ours(ended=2.0), "b": ours(ended=1.0), "c": run(None, status=NOT_STARTED, ended=3.0)}
    for folder, one in calls.items():
        Path(folder).mkdir()
        Path(folder, "sft.json").write_text(json.dumps({"sft/lit-llm": one}))

    assert verdict.read(Path()) == {"sft/lit-llm": calls["a"]}


def test_the_measured_rates_stand_beside_those_that_the_forecast_uses():
    assumed = {rate for name, (_, rate) in verdict.RATES.items() if name != "launch_microseconds"}

    assert assumed == {gpus.H100_MATMUL_TFLOPS, gpus.H100_FLASH_TFLOPS, gpus.H100_TERABYTES_PER_SECOND}
