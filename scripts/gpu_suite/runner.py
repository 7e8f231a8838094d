"""Runs the processes of one piece within its time limit, and keeps their log and figures.

All heavy work is in child processes. This one imports no torch, so it holds no GPU memory and can always stop them.
"""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import psutil
from benchmarks.jobs import MODULES, Figures, environment_for, write_json

from gpu_suite.workloads import WORKLOADS

OK = "ok"
NOT_STARTED = "not started, for lack of time"
LOG = "log.txt"
FIGURES = "figures.json"


@dataclass(frozen=True)
class SuiteOptions:
    output: Path
    models: Path  # keeps the random models between calls
    rehearse: bool
    gpu: str  # to forecast for
    keywords: str  # which choose among the tests or the recipes

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"


class Runner:
    def __init__(
        self, name: str, deadline: float, options: SuiteOptions, scratch: Path, machine: Figures | None
    ) -> None:
        self.name = name
        self.deadline = deadline  # by time.monotonic
        self.options = options
        self.scratch = scratch
        self.machine = machine
        self.failed = False

    def race(self, workload: str, *contestants: str) -> None:
        model = self.model()
        for contestant in contestants:
            folder = self.new_folder()
            job = replace(WORKLOADS[workload].job(model, folder, self.options.rehearse), contestant=contestant)
            arguments = [MODULES[contestant], json.dumps(asdict(job)), folder / FIGURES]
            self.measure(f"{workload}/{contestant}", arguments, folder)

    def model(self, weights: bool = True) -> Path:
        """The random model's folder. It is written only once. If that fails, so do the runs that need it."""
        kind = "whole" if weights else "config"
        if self.options.rehearse:
            kind = "miniature"
        folder = self.options.models / kind
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")
            if self._call(f"the {kind} model", ["gpu_suite.model", unfinished, kind], self.new_folder()) == OK:
                unfinished.rename(folder)
        return folder

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))

    def measure(self, label: str, arguments: list[str | Path], folder: Path, printed: bool = False) -> None:
        """Run `python -m` with `arguments`. Keep the JSON that it writes to `folder / FIGURES`, or that it prints."""
        answer = folder / FIGURES
        start = time.monotonic()
        status = self._call(label, arguments, folder, stdout=answer if printed else None)
        written = answer.read_text() if answer.exists() else ""
        path = self.options.output / f"{self.name}.json"
        runs = json.loads(path.read_text()) if path.exists() else {}
        if status == NOT_STARTED and label in runs:
            return
        runs[label] = {
            "status": status,
            "ended": time.time(),
            "process_seconds": time.monotonic() - start,
            "rehearsal": self.options.rehearse,
            "machine": self.machine,
            "figures": json.loads(written) if written else None,
        }
        write_json(path, runs)

    def _call(self, label: str, arguments: list[str | Path], caches: Path, stdout: Path | None = None) -> str:
        start = time.monotonic()
        log_path = self.options.output / LOG
        with log_path.open("a") as log, (stdout or log_path).open("a") as output:
            print(f"\n===== {self.name}: {label} =====", file=log, flush=True)
            log_start = log.tell()
            status = NOT_STARTED
            if start < self.deadline:
                command = [sys.executable, "-m", *arguments]
                process = subprocess.Popen(command, env=self._environment(caches), stdout=output, stderr=log)
                status = self._wait(process)
        print(f"{self.name}: {label}: {status} ({time.monotonic() - start:.0f} s)", flush=True)
        if status != OK:
            self.failed = True
            print(log_path.read_bytes()[log_start:][-1500:].decode(errors="replace"), flush=True)
        return status

    def _wait(self, process: subprocess.Popen) -> str:
        try:
            code = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            child = psutil.Process(process.pid)
            for member in [child, *child.children(recursive=True)]:  # such as a loader's workers
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            return "stopped at the time limit"
        return f"failed with status {code}" if code else OK

    def _environment(self, caches: Path) -> dict[str, str]:
        environment = environment_for(self.options.device, caches) | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if self.options.rehearse:
            environment["TRITON_INTERPRET"] = "1"  # so that TRL runs Liger's kernels on a CPU too
        return environment
