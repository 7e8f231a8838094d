"""The private names of the trackers' clients. Each client runs in a process of its own, as it does in training."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tracking.conftest import sealed, server  # noqa: F401

TRACKIO_SCRIPT = """
import trackio
from lit_llm.compat.trackers import trackio_has_unsent_metrics, trackio_next_step

run = trackio.init(project="trials", name="run")
assert trackio_next_step(run) == 0
assert not trackio_has_unsent_metrics(run)
run.log({"loss": 0.5}, step=3)
run.finish()

resumed = trackio.init(project="trials", name="run", resume="allow")
assert trackio_next_step(resumed) == 4
resumed.finish()
"""

WANDB_SCRIPT = """
import wandb
from lit_llm.compat.trackers import wandb_metadata_off

assert wandb_metadata_off(offline=True).keys() <= wandb.Settings.model_fields.keys()
"""


def run_script(script):
    variables = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


@pytest.mark.slow
def test_a_trackio_run_knows_its_next_step_and_whether_metrics_are_unsent():
    """`tests/tracking/test_clients.py` has a server that refuses metrics."""
    run_script(TRACKIO_SCRIPT)


@pytest.mark.slow
def test_wandb_has_the_settings_that_switch_its_metadata_off():
    run_script(WANDB_SCRIPT)
