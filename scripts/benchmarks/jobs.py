"""One contestant's run in a process of its own, and the file that keeps what was measured."""

import hashlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import psutil

ROOT = Path(__file__).resolve().parents[2]
OURS = "lit-llm"
COMPILED = "lit-llm-compile"
LIGER = "lit-llm-liger"
PLAIN = "lit-llm-plain"
DEFAULTS = "trl-defaults"
BEST = "trl-best"
PURE_BF16 = "trl-pure-bf16"
CONTESTANTS = OURS, DEFAULTS, BEST  # the others run only on request
VARIANTS = COMPILED, LIGER, PLAIN
BASELINE = "lit-llm-baseline"  # an earlier commit
RIVALS = "axolotl", "torchtune", "litgpt"  # each in an environment of its own
ENTRANTS = OURS, *VARIANTS, DEFAULTS, BEST, PURE_BF16, *RIVALS
MODULES = {
    **dict.fromkeys([OURS, BASELINE, *VARIANTS], "benchmarks.with_lit_llm"),
    **dict.fromkeys([DEFAULTS, BEST, PURE_BF16], "benchmarks.with_trl"),
    **{rival: f"benchmarks.with_{rival}" for rival in RIVALS},
}
NO_TELEMETRY = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MAX_LENGTH = 2048
RANK = 8
ALPHA = 16
SEED = 42

Figures = dict[str, Any]


@dataclass(frozen=True)
class Job:
    task: Literal["sft", "dpo", "orpo", "kto", "distill", "prepare", "import"]
    model: str
    rows: str  # a JSON Lines file
    device: str
    step_size: int = 16
    epochs: int = 1
    lora: bool = False
    contestant: str = OURS
    max_length: int = MAX_LENGTH
    rehearsal: bool = False  # on a CPU, with the settings that a GPU would get
    teacher: str | None = None

    @property
    def has_gpu_settings(self) -> bool:
        return self.device == "cuda" or self.rehearsal

    @property
    def lr(self) -> float:
        return 1e-4 if self.lora else 1e-5

    def fingerprint(self) -> str:
        """Equal for jobs whose figures can be compared."""
        with Path(self.rows).open("rb") as file:
            rows = hashlib.file_digest(file, "sha256").hexdigest()
        # A workload's own model lies beside its rows, in a folder that is new each time.
        model = self.model.removeprefix(str(Path(self.rows).parent))
        settings = {**asdict(self), "model": model, "rows": rows, "cores": CORES}
        settings = {name: value for name, value in settings.items() if value is not None}
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


class Results:
    """Figures by workload and contestant, saved after each run so that an interruption loses only one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.entries = json.loads(path.read_text()) if path and path.exists() else {}

    def keep(self, workload: str, label: str, job: Job, figures: Figures) -> None:
        self.entries.setdefault(workload, {})[label] = {"job": job.fingerprint(), "figures": figures}
        if self.path:
            self.path.write_text(json.dumps(self.entries, indent=2) + "\n")

    def of(self, workload: str, job: Job) -> dict[str, Figures]:
        wanted, entries = job.fingerprint(), self.entries.get(workload, {})
        return {label: entry["figures"] for label, entry in entries.items() if entry["job"] == wanted}


def environment_for(device: str, folder: Path, checkout: Path = ROOT) -> dict[str, str]:
    """For a process with its caches in `folder`, and with the lit_llm package that `checkout` holds."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import_paths = [str(checkout), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
        "PYTHONSAFEPATH": "1",  # or a lit_llm in the working directory would come before the checkout's
        "LIT_LLM_CACHE": str(folder / "lit-llm"),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        **NO_TELEMETRY,
        # TRL would spread over all the GPUs that it sees.
        "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else "",
    }


def run(job: Job, folder: Path, python: str = sys.executable, checkout: Path = ROOT) -> Figures:
    """Run `job` with its caches in `folder`."""
    print(f"{job.contestant}: {job.task} ...", file=sys.stderr, flush=True)
    folder.mkdir(exist_ok=True)
    log, answer = folder / "log.txt", folder / "figures.json"
    environment = environment_for(job.device, folder, checkout)
    if job.contestant in RIVALS:
        environment["HF_HUB_OFFLINE"] = "1"
    command = [python, "-m", MODULES[job.contestant], json.dumps(asdict(job)), str(answer)]
    start, peak = time.perf_counter(), 0.0
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        while process.poll() is None:
            if job.task == "prepare":  # sampling takes a little time, which training is spared
                peak = max(peak, _tree_memory_gb(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
    if process.returncode:
        sys.exit(f"{log.read_text()[-4000:]}\n{job.contestant} failed with status {process.returncode}")
    return {"memory_gb": peak, "process_seconds": time.perf_counter() - start, **json.loads(answer.read_text())}


def serve(work: Callable[[Job], Figures]) -> None:
    """The other end of `run`, in the contestant's process."""
    serve_in_stages(lambda job: [work(job)])


def serve_in_stages(work: Callable[[Job], Iterable[Figures]]) -> None:
    """As `serve`, for work that improves its figures as it goes. The latest are kept if the process is stopped."""
    _, job, answer = sys.argv
    for figures in work(Job(**json.loads(job))):
        write_json(Path(answer), figures)


def write_json(path: Path, value: Any) -> None:
    """In one move, so that a process that is stopped leaves no half of a file."""
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_text(json.dumps(value, indent=2) + "\n")
    unfinished.replace(path)


def now(device: str) -> float:
    """The time, once the device has finished what it was given."""
    if device == "cuda":
        import torch

        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def timed() -> Iterator[Figures]:
    """Gives figures that get the block's `seconds`, and its `cpu_seconds` with those of the children that ended."""
    figures: Figures = {}
    start = time.perf_counter()
    cpu_start = _cpu_seconds()
    yield figures
    figures["seconds"] = time.perf_counter() - start
    figures["cpu_seconds"] = _cpu_seconds() - cpu_start


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timings(ends: list[float], reference_seconds: float) -> Figures:
    """`ends` has 0 and then each step's end. `reference_seconds` is the reference pass, if it came before them.

    `seconds_per_step` is from the later half of the steps, after any warming up, with a step's share of that pass.
    """
    steps = len(ends) - 1
    later_seconds = ends[-1] - ends[steps // 2]
    later_steps = steps - steps // 2
    return {
        "seconds": ends[-1] + reference_seconds,
        "later_seconds": later_seconds,
        "seconds_per_step": later_seconds / later_steps + reference_seconds / steps,
        "step_seconds": [end - start for start, end in pairwise(ends)],
    }


def peak_memory_gb(device: str) -> float:
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _tree_memory_gb(pid: int) -> float:
    """Pages that forked workers share count once, where the system can tell."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total / 1e9
