"""How long the commands take before they do anything."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import lightning as L

from benchmarks.commands import Bench
from benchmarks.tables import section

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = 3


def before_the_first_step(bench: Bench) -> str:
    """The quick commands as whole processes, and what `fit` adds to imports and loading before its first step."""
    rows = []
    for command in ("--help", "recipes"):
        seconds = []
        for _run in range(RUNS):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "lit_llm", command], check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
        rows.append([f"`lit-llm {command}`", f"{statistics.median(seconds):.2f}"])
    for tuning in ("Full", "LoRA"):
        probe = [sys.executable, "-m", "benchmarks.startup", tuning]
        runs = [_last_number([*probe, str(bench.folder / f"{tuning}-{run}")]) for run in range(RUNS)]
        rows.append([f"`lit-llm fit`, {tuning}, beyond imports and loading", f"{statistics.median(runs):.2f}"])
    return section("startup", ["command", f"seconds, median of {RUNS}"], rows, [])


def _last_number(command: list[str]) -> float:
    finished = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr[-4000:])
    return float(finished.stdout.split()[-1])


class Stop(L.Callback):
    def __init__(self, since: float) -> None:
        self.since = since

    def on_train_batch_start(self, *_: Any) -> None:
        print(time.perf_counter() - self.since, flush=True)
        os._exit(0)


def _plain_loading(tuning: str) -> float:
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start = time.perf_counter()
    AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    if tuning == "LoRA":
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return time.perf_counter() - start


if __name__ == "__main__":
    import lit_llm.cli.fit
    from lit_llm.cli.main import main

    for name in lit_llm.__all__:
        getattr(lit_llm, name)
    tuning, folder = sys.argv[1:]
    _plain_loading(tuning)  # which imports what those libraries put off
    since = _plain_loading(tuning) + time.perf_counter()
    settings = f"fit --model.pretrained {MODEL} --model.tuning {tuning} --data.sources sample:chats".split()
    stop = f"{{class_path: __main__.Stop, init_args: {{since: {since}}}}}"
    main([*settings, "--trainer.default_root_dir", folder, "--trainer.callbacks+", stop])
