"""The private names of Trackio's client, which runs in a process of its own here as it does in training."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.tracking.conftest import sealed, server  # noqa: F401

SCRIPT = """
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


@pytest.mark.slow
def test_a_trackio_run_knows_its_next_step_and_whether_metrics_are_unsent(monkeypatch):
    """`tests/tracking/test_clients.py` has a server that refuses metrics."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))

    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
