"""Runs lit-llm's commands for a study, and reads back what they logged."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.workloads import Row, characters, write_rows

_BARE = "--trainer.accelerator cpu --trainer.enable_checkpointing false --export.model false"


@dataclass(frozen=True)
class Run:
    curves: dict[str, dict[int, float]]

    @property
    def memory_gb(self) -> float:
        return max(self.curves["perf/peak_memory_gb"].values())

    @property
    def tokens_per_second(self) -> float:
        return harmonic_mean(list(self.curves["perf/tokens_per_second"].values()))


@dataclass(frozen=True)
class Bench:
    """`rows` are those of the source `data`. `results` is a folder that keeps the curves of long runs."""

    model: str
    data: str
    rows: list[Row]
    folder: Path
    results: Path

    def file(self, name: str, rows: list) -> str:
        return write_rows(rows, self.folder / name)

    def short_rows(self, count: int) -> str:
        return self.file("short", [row for row in self.rows if characters(*row.values()) < 150][:count])

    def fit(self, arguments: str) -> Run:
        folder = self.folder / f"run-{len(list(self.folder.glob('run-*')))}"
        self._call(f"fit --model.pretrained {self.model} {arguments} {_BARE} --trainer.default_root_dir {folder}")
        events = EventAccumulator(str(folder / "tensorboard"), size_guidance={"scalars": 0}).Reload()
        return Run({tag: {one.step: one.value for one in events.Scalars(tag)} for tag in events.Tags()["scalars"]})

    def fit_once(self, name: str, arguments: str) -> Run:
        """As `fit`, unless `results` has a run of this name already."""
        path = self.results / f"{name}.json"
        if not path.exists():
            self.results.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self.fit(arguments).curves))
        stored = json.loads(path.read_text())
        return Run({tag: {int(step): value for step, value in curve.items()} for tag, curve in stored.items()})

    def estimate_gb(self, arguments: str) -> float:
        return json.loads(self._call(f"check --model.pretrained {self.model} {arguments} {_BARE} --json"))["memory_gb"]

    def _call(self, line: str) -> str:
        command = [sys.executable, "-m", "lit_llm", *shlex.split(line)]
        environment = os.environ | {"LIT_LLM_CACHE": str(self.folder / "cache")}
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{finished.stderr[-4000:]}\nlit-llm {line} failed")
        return finished.stdout
