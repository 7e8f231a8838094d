"""How much Full, LoRA and Rotation learn, on two tasks.

Each tuning tries the same number of learning rates with the first seed. The rate with the lowest loss on the validation
rows is run with the other seeds too, and is reported on the test rows.
"""

import json
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from benchmarks.commands import Bench, Run
from benchmarks.facts import GUESSING_LOSS, fact_rows
from benchmarks.tables import section
from benchmarks.workloads import MOST_ROWS
from lit_llm.data.reading import ReadingLog, open_source

SEEDS = (42, 43)
TUNINGS = {
    "Full": "",
    "LoRA": "--model.tuning LoRA",
    "Rotation": "--model.tuning Rotation",
    "Rotation, 30M": "--model.tuning Rotation --model.tuning.max_active_params 30M",
    "Rotation, 16.8M": "--model.tuning Rotation --model.tuning.max_active_params 16814376",  # an eighth of SmolLM2-135M
}
_COLUMNS = ["tuning", "rate", "test loss by seed", "of Full's gain", "peak GB", "of Full's"]


@dataclass(frozen=True)
class Task:
    """`rates` has the learning rates that each tuning tries."""

    name: str
    splits: dict[str, list[dict]]
    rows_a_step: int
    rates: dict[str, tuple[float, ...]]
    guessing_loss: float | None = None


def instructions(path: str) -> Task:
    rows = [row.fields for row in islice(open_source({"path": path})["train"].rows(ReadingLog()), MOST_ROWS)]
    distinct = {json.dumps(row): row for row in rows}.values()
    short = [row for row in distinct if sum(len(str(cell)) for cell in row.values()) < 420]
    splits = {"train": short[:288], "test": short[288:352], "validation": short[352:416]}
    rates = {
        "Full": (5e-5, 1.5e-4),
        "LoRA": (5e-4, 1.5e-3),
        "Rotation": (2.6e-4, 5.2e-4),
        "Rotation, 30M": (3e-4,),
        "Rotation, 16.8M": (3e-4, 5.4e-4),
    }
    return Task("instructions", splits, 3, rates)


def facts() -> Task:
    rates = {
        "Full": (2e-4, 4e-4, 8e-4),
        "LoRA": (1e-3, 2e-3, 4e-3),
        "Rotation": (5e-4, 1e-3, 2e-3),
        "Rotation, 16.8M": (7.5e-4, 1.5e-3, 3e-3),
    }
    return Task("facts", fact_rows(), 16, rates, GUESSING_LOSS)


def trained(bench: Bench, task: Task, tuning: str, rate: float, seed: int) -> Run:
    """One epoch with the default schedule. The run with Full's first rate and seed scores the base model too."""
    files = {split: bench.file(f"{task.name}-{split}", rows) for split, rows in task.splits.items()}
    held_out = json.dumps([{"name": split, "path": files[split]} for split in ("validation", "test")])
    is_first = (tuning, rate, seed) == ("Full", task.rates["Full"][0], SEEDS[0])
    arguments = (
        f"--data.sources {files['train']} --data.val_sources '{held_out}' --data.global_batch_size {task.rows_a_step} "
        f"{TUNINGS[tuning]} --model.optimizer.lr {rate} --seed_everything {seed} --validation.at_start {is_first}"
    )
    return bench.fit_once(f"{task.name}, {tuning}, {rate:g}, seed {seed}", arguments)


def quality(bench: Bench) -> str:
    """What each tuning learns of instructions and of new facts. It takes 90 minutes on one core."""
    return "\n\n".join(_compared(bench, task) for task in (instructions(bench.data), facts()))


def _compared(bench: Bench, task: Task) -> str:
    chosen = {}
    notes = []
    for tuning, rates in task.rates.items():
        losses = {rate: _loss(trained(bench, task, tuning, rate, SEEDS[0]), "validation") for rate in rates}
        chosen[tuning] = min(losses, key=losses.__getitem__)
        tries = ", ".join(f"{loss:.4f} at {rate:g}" for rate, loss in losses.items())
        notes.append(f"Validation loss of {tuning}: {tries}.")
    runs = {tuning: [trained(bench, task, tuning, rate, seed) for seed in SEEDS] for tuning, rate in chosen.items()}
    base_loss = trained(bench, task, "Full", task.rates["Full"][0], SEEDS[0]).curves["val/loss/test"][0]
    notes.append(f"Before training, the test loss is {base_loss:.4f}.")
    rows = [[tuning, f"{rate:g}", *_cells(runs[tuning], runs["Full"], base_loss)] for tuning, rate in chosen.items()]
    columns = _COLUMNS
    if task.guessing_loss:
        columns = [*columns, "of Full's gain over guessing"]
        for row, own in zip(rows, runs.values(), strict=True):
            row.append(_share_of_gain(own, runs["Full"], task.guessing_loss))
    steps = len(task.splits["train"]) // task.rows_a_step
    return section(f"quality, {task.name}: {steps} steps of {task.rows_a_step} rows", columns, rows, notes)


def _cells(runs: list[Run], full: list[Run], base_loss: float) -> list[str]:
    losses = ", ".join(f"{_loss(run, 'test'):.4f}" for run in runs)
    peak = max(run.memory_gb for run in runs)
    full_peak = max(run.memory_gb for run in full)
    return [losses, _share_of_gain(runs, full, base_loss), f"{peak:.2f}", f"{peak / full_peak:.0%}"]


def _share_of_gain(runs: list[Run], full: list[Run], start: float) -> str:
    gain = start - fmean(_loss(run, "test") for run in runs)
    full_gain = start - fmean(_loss(run, "test") for run in full)
    return f"{gain / full_gain:.1%}"


def _loss(run: Run, split: str) -> float:
    curve = run.curves[f"val/loss/{split}"]
    return curve[max(curve)]
