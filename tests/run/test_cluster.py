"""What schedulers and several nodes do to a run."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch

from lit_llm.run import run
from tests import ranks
from tests.running import command, weights
from tests.strategies.runs import alone, line

pytestmark = pytest.mark.usefixtures("rows")

RUN = "--trainer.default_root_dir run"


class Preempted(L.Callback):
    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)


def test_slurm_s_requeue_signal_saves_an_ordinary_checkpoint_and_the_requeued_job_resumes(llama, monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued.txt\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    os.environ.update(SLURM_NTASKS="1", SLURM_JOB_ID="77", SLURM_JOB_NAME="train", SLURM_PROCID="0", SLURM_LOCALID="0")
    job = f"{line(llama)} {RUN} --trainer.callbacks+={__name__}.Preempted"

    assert command(job) == 128 + signal.SIGUSR1
    assert Path("requeued.txt").read_text() == "requeue 77\n"
    assert sorted(path.name for path in Path("run").rglob("*.ckpt")) == ["last.ckpt", "step-000002.ckpt"]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert command(job) == 0

    torch.testing.assert_close(weights("run"), weights(alone(line(llama))), rtol=0, atol=0)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def on_a_disk_of_its_own(arguments):
    node = Path(f"node-{os.environ['RANK']}")
    node.mkdir()
    (node / "chats.jsonl").write_bytes(Path("chats.jsonl").read_bytes())
    os.chdir(node)
    return command(arguments)


@pytest.mark.slow
def test_nodes_that_share_no_disk_are_refused_before_any_step(llama):
    processes = ranks.start_ranks(2, partial(on_a_disk_of_its_own, f"{line(llama)} {RUN} --trainer.devices 2"))

    assert ranks.finish(processes) == [1, 1]
    assert "cannot be seen from rank 1" in ranks.output(2) and "step 1/" not in ranks.output(2)


def with_a_slow_export(arguments):
    write_results = run.write_results

    def slowly(*args):
        time.sleep(2)
        write_results(*args)

    run.write_results = slowly
    assert command(arguments) == 0
    assert Path("run/model/config.json").exists()


@pytest.mark.slow
def test_ranks_stay_until_the_export_is_done(llama):
    said = ranks.on_ranks(2, partial(with_a_slow_export, f"{line(llama)} {RUN} --trainer.devices 2"))

    assert "Try it" in said
