"""Real processes, ended by real signals."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests import ranks, tiny
from tests.running import assert_same_folders, board, command, weights
from tests.strategies.runs import alone, line, overlay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rows", "pairs")]

RUN = "--trainer.default_root_dir run"
ADAMW = "--model.optimizer.lr 0.003"


def newest_step():
    return max((int(path.stem[5:]) for path in Path("run/checkpoints").glob("step-*.ckpt")), default=0)


@pytest.mark.parametrize("kills", [2, pytest.param(7, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("objective", "tuning"), [("sft", "full"), ("dpo", "lora"), ("sft", "rotation")])
def test_a_run_that_is_killed_at_random_ends_as_the_unbroken_one(objective, tuning, kills):
    arguments = line(tiny.saved("model", attention_dropout=0.1), objective, tuning, ADAMW)
    arguments += f" --trainer.max_steps {8 * kills} --validation.every_n_steps 3"
    killed, draw = f"{arguments} {RUN} --ckpt_path last --checkpoint.every_n_steps 1", random.Random(kills)

    for number in range(kills):
        process, reached = ranks.start(killed), newest_step() + draw.randint(1, 3)
        assert ranks.wait_for(lambda reached=reached: newest_step() >= reached, [process])
        if number % 2:
            assert ranks.wait_for(lambda: any(Path("run/checkpoints").glob(".step*.partial")), [process])
        else:
            time.sleep(draw.random() / 20)
        process.kill()
        assert ranks.finish([process]) == [-signal.SIGKILL]
    assert command(killed) == 0

    torch.testing.assert_close(weights("run"), weights(alone(arguments)), rtol=0, atol=0)
    assert board("run")["train/loss"].items() <= board("alone")["train/loss"].items()
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_step_saves_and_says_how_to_resume_and_no_second_run_gets_in(number, llama, capsys):
    arguments = f"{line(llama)} --trainer.max_steps 1000"
    process = ranks.start(f"{arguments} {RUN} --checkpoint.every_n_steps 5")
    assert ranks.wait_for(newest_step, [process])
    os.kill(process.pid, signal.SIGSTOP)
    assert command(f"{arguments} {RUN} --ckpt_path last") == 1
    assert "is in use by another run" in capsys.readouterr().err

    os.kill(process.pid, number)
    os.kill(process.pid, signal.SIGCONT)

    assert ranks.finish([process]) == [128 + number]
    said, advice = Path("process.log").read_text().split("To resume:")
    assert f"Stopped after step {newest_step()}." in said
    end = f"--trainer.max_steps {newest_step() + 3}"
    assert command(f"{advice.strip().removeprefix('lit-llm')} {end}") == 0
    torch.testing.assert_close(weights("run"), weights(alone(f"{arguments} {end}")), rtol=0, atol=0)
    assert board("run")["train/loss"] == board("alone")["train/loss"]


def test_a_scheduler_s_signal_to_every_process_stops_in_good_order(llama):
    arguments = f"{line(llama)} --trainer.devices 2 --data.loader.workers 1 {RUN} --trainer.max_steps 1000"
    whole = [sys.executable, "-m", "lit_llm", *shlex.split(arguments), "--checkpoint.every_n_steps=3"]

    with subprocess.Popen(whole, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not newest_step() and process.poll() is None:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGTERM)
        _, said = process.communicate(timeout=300)

    assert process.returncode == 143, said
    assert f"Stopped after step {newest_step()}." in said and "Traceback" not in said


def test_a_signal_to_one_rank_stops_all_after_the_same_step(llama):
    processes = ranks.start_ranks(2, f"{line(llama)} {overlay('fsdp')} {RUN} --trainer.max_steps 1000")
    assert ranks.wait_for(Path("run/config.yaml").exists, processes)
    time.sleep(0.5)

    processes[1].terminate()

    assert ranks.finish(processes) == [143, 143]
    assert ranks.output(2).count(f"Stopped after step {newest_step()}.") == 1


def test_an_error_on_one_rank_ends_all_with_its_message_and_leaves_no_process(llama):
    Path("faulty.py").write_text(
        "import lightning, lit_llm\n"
        "class Fault(lightning.Callback):\n"
        "    def on_train_batch_start(self, trainer, *_):\n"
        "        if trainer.global_step == trainer.global_rank == 1:\n"
        "            raise lit_llm.UserError('the second rank is tired')\n"
    )
    arguments = shlex.split(f"{line(llama)} --trainer.devices 2 --trainer.callbacks faulty.Fault {RUN}")

    with subprocess.Popen([sys.executable, "-m", "lit_llm", *arguments], stderr=subprocess.PIPE, text=True) as process:
        while not (children := psutil.Process(process.pid).children()):
            time.sleep(0.1)
        _, said = process.communicate(timeout=300)

    assert process.returncode == 1
    assert said.endswith("Error: on rank 1: the second rank is tired\n") and "Traceback" not in said
    assert not any(child.is_running() for child in children)


def test_two_torchrun_nodes_give_one_process_s_run(llama):
    nodes = f"--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {ranks.free_port()}"
    arguments = f"-m lit_llm {line(llama)} {overlay('fsdp')} --trainer.num_nodes 2 --trainer.devices 1 {RUN}"
    lines = [
        shlex.split(f"{sys.executable} -m torch.distributed.run {nodes} --node-rank {n} {arguments}") for n in (0, 1)
    ]

    started = [subprocess.Popen(one, stdout=subprocess.PIPE, text=True) for one in lines]
    first, second = (process.communicate(timeout=300)[0] for process in started)

    assert [process.returncode for process in started] == [0, 0]
    assert "step 4/4" in first and second == ""
    assert_same_folders("run", alone(line(llama)))
