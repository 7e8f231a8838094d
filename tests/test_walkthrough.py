"""The walkthrough with its real model. tests/test_docs.py runs the same commands with a tiny one."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.running import command
from tests.test_docs import ROOT, commands


@pytest.mark.exhaustive
def test_the_model_learns_to_route_tickets():
    shutil.copytree(ROOT / "examples", "examples")

    for line in commands(ROOT / "docs/walkthrough.md"):
        assert command(line) == 0, line

    rows = list(map(json.loads, Path("runs/tickets/evaluation/predictions.jsonl").read_bytes().splitlines()))
    base, run = (
        sum(row["models"][one]["prediction"] == row["reference"] for row in rows) / len(rows) for one in (0, 1)
    )
    assert base < 0.1
    assert run > 0.8
    with Path("routed.csv").open(encoding="utf-8-sig") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == ["billing", "shipping", "account", "technical"]
