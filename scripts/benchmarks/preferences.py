"""Whether ORPO and KTO move their held-out metrics the right way."""

from benchmarks import tables
from benchmarks.commands import Bench
from benchmarks.jobs import ROOT

METRICS = ("loss", "reward_margin", "log_prob_chosen", "log_prob_rejected", "reward_accuracy")


def held_out(bench: Bench) -> str:
    """ORPO's and KTO's recipes on the shipped samples: the held-out rows before and after. It needs no --data."""
    rows = []
    for method in ("orpo", "kto"):
        recipe = f"--config {ROOT}/configs/quickstart-{method}.yaml --model.pretrained {bench.model}"
        curves = bench.fit(f"{recipe} --validation.every_n_steps 1000").curves  # so only at the start and the end
        for step in curves["val/loss"]:
            rows.append([f"{method.upper()}, step {step}", *(f"{curves[f'val/{name}'][step]:.3f}" for name in METRICS)])
    return tables.section("preferences: 16 held-out rows", ["run", *(f"`val/{name}`" for name in METRICS)], rows, [])
