"""Whether distillation brings a student nearer to its teacher on held-out rows."""

from benchmarks import tables
from benchmarks.commands import Bench
from benchmarks.jobs import ROOT
from benchmarks.workloads import characters

METRICS = ("divergence", "teacher_agreement", "cross_entropy", "token_accuracy", "teacher_accuracy")
TRAINING_ROWS = 96
HELD_OUT_ROWS = 32


def held_out(bench: Bench) -> str:
    """Distillation's recipe on rows of 150 to 450 characters: the held-out rows before and after."""
    rows = [row for row in bench.rows if 150 <= characters(*row.values()) < 450]
    validation = bench.file("validation", rows[:HELD_OUT_ROWS])
    training = bench.file("train", rows[HELD_OUT_ROWS:][:TRAINING_ROWS])
    recipe = f"--config {ROOT}/configs/quickstart-distill.yaml --model.pretrained {bench.model}"
    data = f"--data.sources {training} --data.val_sources {validation} --data.holdout 0"
    curves = bench.fit(f"{recipe} {data} --validation.every_n_steps 1000").curves  # so only at the start and the end
    cells = [[str(step), *(f"{curves[f'val/{name}'][step]:.4f}" for name in METRICS)] for step in curves["val/loss"]]
    title = f"distillation: {TRAINING_ROWS} rows, and {HELD_OUT_ROWS} held out"
    return tables.section(title, ["step", *(f"`val/{name}`" for name in METRICS)], cells, [])
