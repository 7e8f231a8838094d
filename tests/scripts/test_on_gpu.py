"""The GPU suite keeps to its time, loses no figures, and can be rehearsed on a CPU."""

import json
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from gpu_suite.model import write_model
from gpu_suite.pieces import PIECES
from gpu_suite.runner import FIGURES, Runner, SuiteOptions
from gpu_suite.workloads import STEPS, WORKLOADS
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lit_llm import SFTData

ROOT = Path(__file__).parents[2]
needs_trl = pytest.mark.skipif(not find_spec("trl") or not find_spec("liger_kernel"), reason="needs TRL and Liger")

NEVER_ENDS = """
import json, pathlib, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path(sys.argv[1]).write_text(json.dumps({"worker": worker.pid}))
print("half done")
time.sleep(600)
"""
MIXED_TESTS = """
import os, pytest
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip("no reason to run")
def test_lacks_a_package(): import absent
def test_crashes(): os._exit(1)
"""


def on_gpu(arguments):
    command = [sys.executable, ROOT / "scripts/on_gpu.py", "--models", "models", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def runner(seconds):
    options = SuiteOptions(output=Path(), models=Path("models"), rehearse=True, gpu="H100", keywords="")
    return Runner("piece", time.monotonic() + seconds, options, Path(), machine=None)


def saved(piece):
    return json.loads(Path(f"{piece}.json").read_text())


def test_the_manual_lists_the_pieces_in_order_with_their_limits_of_under_eight_minutes():
    rows = re.findall(r"^\| `([a-z-]+)` \| ([\d.]+) \|", (ROOT / "docs/gpu-suite.md").read_text(), re.MULTILINE)

    listed = re.findall(r"^(\S+) +([\d.]+) min", on_gpu("--list").stdout, re.MULTILINE)

    assert [(name, float(minutes)) for name, minutes in rows] == [(name, float(minutes)) for name, minutes in listed]
    assert len(listed) == len(PIECES)
    assert all(float(minutes) < 8 for _, minutes in listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stf --output out", "some of these pieces: sft, rates"),
        ("sft", "give --output"),
        ("sft --output out --total 0", "must be above 0"),
        ("sft --output out -k flash", "needs the piece `tests`"),
        ("verdict --output out", "out has no figures"),
        pytest.param("sft --output out", "There is no CUDA device here", marks=pytest.mark.slow),
    ],
)
def test_a_call_that_cannot_work_says_why_and_writes_nothing(arguments, message):
    finished = on_gpu(arguments)

    assert finished.returncode
    assert message in finished.stderr
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_run_is_stopped_with_its_workers_at_the_limit_and_its_figures_so_far_are_kept(monkeypatch):
    Path("never_ends.py").write_text(NEVER_ENDS)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    piece = runner(seconds=3)

    piece.measure("first", ["never_ends", FIGURES], Path())
    piece.measure("first", ["never_ends", FIGURES], piece.new_folder())
    piece.measure("second", ["never_ends", FIGURES], piece.new_folder())

    runs = saved("piece")
    assert runs["first"]["status"] == "stopped at the time limit"
    assert runs["second"]["status"] == "not started, for lack of time"
    assert "half done" in Path("log.txt").read_text()
    worker = runs["first"]["figures"]["worker"]
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
    assert piece.failed


def test_a_run_that_fails_shows_its_error_and_the_next_one_runs(capsys):
    Path("given.json").write_text('{"seconds": 2}')
    piece = runner(seconds=60)

    piece.measure("broken", ["json.tool", "absent.json"], piece.new_folder(), printed=True)
    piece.measure("sound", ["json.tool", "given.json"], piece.new_folder(), printed=True)

    runs = saved("piece")
    assert runs["broken"]["status"].startswith("failed with status")
    assert "absent.json" in capsys.readouterr().out
    assert runs["sound"]["status"] == "ok"
    assert runs["sound"]["figures"] == {"seconds": 2}


@pytest.mark.slow
def test_each_test_s_outcome_is_saved_even_if_one_crashes():
    Path("test_mixed.py").write_text(MIXED_TESTS)
    program = """
import pathlib, pytest
from gpu_suite.tests import Recorder
pytest.main(["-n1", "test_mixed.py"], plugins=[Recorder(pathlib.Path("outcomes.json"))])
"""

    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(ROOT / "scripts")}, check=True)

    assert saved("outcomes") == {
        "test_mixed.py::test_passes": "passed",
        "test_mixed.py::test_fails": "failed",
        "test_mixed.py::test_skips": "skipped: no reason to run",
        "test_mixed.py::test_lacks_a_package": "failed: No module named 'absent'",
        "test_mixed.py::test_crashes": "failed",
    }


def test_the_model_has_the_size_of_smollm3_3b():
    write_model(Path("model"), "config")

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model"))

    assert model.num_parameters() == 3_075_098_624


def first_step(workload):
    write_model(Path("model"), "config")
    job = WORKLOADS[workload].job(Path("model"), Path(), rehearsal=False)
    prepared = SFTData(job.rows, max_length=job.max_length).prepare(AutoTokenizer.from_pretrained("model"))
    examples = prepared.splits["train"]
    assert len(examples) == STEPS * job.step_size
    return [examples[index] for index in range(job.step_size)]


def test_the_sft_workload_has_64_rows_of_about_900_tokens_a_step():
    lengths = [len(sequence.ids) for example in first_step("sft") for sequence in example.sequences]

    assert len(lengths) == 64
    assert sum(lengths) / 64 == pytest.approx(900, rel=0.05)


def test_each_answer_of_the_chat_workload_is_a_sequence_of_its_own():
    assert [len(example.sequences) for example in first_step("chat")] == [100, 100]


@pytest.mark.slow
@needs_trl
def test_the_first_race_can_be_rehearsed():
    finished = on_gpu("sft verdict --rehearse --output .")

    assert finished.returncode == 0, finished.stdout
    assert "The counts agree: 4 steps" in finished.stdout
    assert "padding-free, torch_varlen attention, Liger" in finished.stdout
    assert "The targets are not judged" in finished.stdout
    ours, theirs = (run["figures"]["losses"] for run in saved("sft").values())
    assert len(ours) == 4
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.exhaustive
@needs_trl
def test_all_pieces_can_be_rehearsed():
    finished = on_gpu("all --rehearse --limit 900 --output .")

    assert finished.returncode == 0, finished.stdout
    assert all(saved(piece) for piece in PIECES)
    assert finished.stdout.count("The counts agree") == 4  # sft, lora, shared-prompt and dpo
    assert "differ" not in finished.stdout
    assert "| skipped: needs a CUDA device |" in finished.stdout
    assert len(re.findall(r"^\| [\w-]+ \| tree \|", finished.stdout, re.MULTILINE)) == len(WORKLOADS)
    assert "aten::mm" in Path("profile.txt").read_text()
