"""Benchmarks the present code against an earlier commit's, in alternating runs."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import tables
from benchmarks.jobs import BASELINE, OURS, ROOT, Figures, Job, run
from lit_llm.errors import UserError


@dataclass(frozen=True)
class Baseline:
    commit: str
    checkout: Path  # holds that commit's lit_llm folder


@contextmanager
def checked_out(commit: str) -> Iterator[Baseline]:
    command = ["git", "archive", "--end-of-options", commit, "lit_llm"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        cause = archive.stderr.decode().strip()
        raise UserError(f"--baseline {commit}: {cause}. Name a commit of this repository, as `git log` lists them")
    with TemporaryDirectory(prefix="lit-llm-baseline-") as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Baseline(commit, Path(folder))


def turns(repeats: int) -> list[str]:
    """A B, B A, A B, ...: each goes first in every other round, so that a steady drift favours neither."""
    rounds = [(BASELINE, OURS), (OURS, BASELINE)]
    return [contestant for repeat in range(repeats) for contestant in rounds[repeat % 2]]


def race(job: Job, baseline: Baseline, repeats: int, folder: Path) -> dict[str, list[Figures]]:
    """Each side's runs, in order. Both are driven by the present benchmark code."""
    checkouts = {BASELINE: baseline.checkout, OURS: ROOT}
    runs: dict[str, list[Figures]] = {BASELINE: [], OURS: []}
    for turn, contestant in enumerate(turns(repeats)):
        own_job = replace(job, contestant=contestant)
        runs[contestant].append(run(own_job, folder / f"turn-{turn}", checkout=checkouts[contestant]))
    return runs


def median_run(runs: list[Figures]) -> Figures:
    """Of an even number of runs, the slower of the middle two."""
    return sorted(runs, key=lambda figures: figures["seconds"])[len(runs) // 2]


def table(workload: str, commit: str, runs: dict[str, list[Figures]]) -> str:
    labels = {BASELINE: commit, OURS: "present"}
    seconds = {contestant: [figures["seconds"] for figures in runs[contestant]] for contestant in labels}
    rows = [
        [
            label,
            f"{median(seconds[contestant]):.2f}",
            ", ".join(f"{one:.2f}" for one in seconds[contestant]),
            f"{median(figures['memory_gb'] for figures in runs[contestant]):.2f}",
            f"{runs[contestant][-1]['last_loss']:.4f}",
        ]
        for contestant, label in labels.items()
    ]
    speed = median(seconds[BASELINE]) / median(seconds[OURS])
    by_round = [before / after for before, after in zip(seconds[BASELINE], seconds[OURS], strict=True)]
    notes = [
        f"The present code has {speed:.2f}x the speed of {commit}, by the medians.",
        f"Single rounds give {min(by_round):.2f}x to {max(by_round):.2f}x.",
        tables.count_agreement({label: runs[contestant][-1] for contestant, label in labels.items()}),
    ]
    columns = ["code", "median seconds", "each run", "peak GB", "last loss"]
    return tables.section(f"{workload}: against {commit}", columns, rows, notes)
