"""The verdict, as Markdown, from the files of whichever pieces have run. It needs no GPU."""

import json
from collections import Counter
from pathlib import Path

from benchmarks.jobs import BEST, ENTRANTS, OURS, PURE_BF16, Figures
from benchmarks.tables import count_agreement, section

from gpu_suite.pieces import PIECES
from gpu_suite.runner import NOT_STARTED, OK
from gpu_suite.workloads import WORKLOADS

TARGET_MFU = 0.45
TARGET_SPEED = 2.0  # over TRL's best
LOSS_TOLERANCE = 0.01  # relative, for bf16's rounding
# What each figure of the rates piece is, and what the forecast assumes for an H100.
RATES = {
    "product_tflops": ("large matmuls, TFLOP/s", 800),
    "sustained_product_tflops": ("large matmuls for some seconds, TFLOP/s", 800),
    "mlp_product_tflops": ("an MLP's matmul for 4,800 tokens, TFLOP/s", 800),
    "attention_tflops": ("flash attention on rows of 900, TFLOP/s", 300),
    "long_attention_tflops": ("flash attention on rows of 8,192, TFLOP/s", 300),
    "terabytes_per_second": ("copying, TB/s", 3.0),
    "launch_microseconds": ("one launch, microseconds", 0),
}

Runs = dict[str, Figures]  # by label, as Runner.measure writes them


def read(folder: Path) -> Runs:
    """For each label, the latest run that started, from `folder` and the folders below it."""
    files = [path for name in PIECES for path in folder.rglob(f"{name}.json")]
    runs = [labelled for path in files for labelled in json.loads(path.read_text()).items()]
    return dict(sorted(runs, key=lambda labelled: (labelled[1]["status"] != NOT_STARTED, labelled[1]["ended"])))


def verdict(runs: Runs) -> str:
    figures = {label: run["figures"] for label, run in runs.items() if run["figures"]}
    parts = [
        _heading(runs),
        *(_race(workload, _below(workload, figures)) for workload in WORKLOADS),
        _recipes(_below("recipes", figures)),
        _forecasts(runs, figures),
        _rates(figures.get("rates")),
        _tests(_below("tests", figures)),
        _statuses(runs),
        _targets(runs, _below("sft", figures)),
    ]
    return "\n\n".join(filter(None, parts))


def _below(prefix: str, figures: dict[str, Figures]) -> dict[str, Figures]:
    return {label.partition("/")[2]: one for label, one in figures.items() if label.startswith(f"{prefix}/")}


def _machines(runs: Runs) -> list[str]:
    described = set()
    for machine in filter(None, (run["machine"] for run in runs.values())):
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        described.add(f"{machine['device']}, {machine['cores']} cores; Python {machine['python']}, {versions}")
    return sorted(described)


def _heading(runs: Runs) -> str:
    lines = _machines(runs)
    if len(lines) > 1:
        lines.append("**These figures are from several machines. Compare only those from one.**")
    if any(run["rehearsal"] for run in runs.values()):
        lines.append("**This is a rehearsal, in miniature on a CPU. Its figures say nothing about a GPU.**")
    return "\n".join(lines)


def _mfu(ours: Figures, seconds_per_step: float) -> float | None:
    """Every contestant is credited with the same work: the FLOPs that the step's distinct tokens need."""
    if ours["peak_flops"] is None:
        return None
    return ours["flops"] / ours["steps"] / seconds_per_step / ours["peak_flops"]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _same_counts(ours: Figures, theirs: Figures) -> bool:
    return all(ours[key] == theirs[key] for key in ("steps", "tokens", "scored"))


def _same_losses(workload: str, ours: Figures, theirs: Figures) -> bool:
    """Each trainer draws its own adapters, so under LoRA only the first step's losses must agree."""
    compared = 1 if WORKLOADS[workload].lora else None
    losses = zip(ours["losses"][:compared], theirs["losses"][:compared], strict=False)
    return all(abs(own - other) <= LOSS_TOLERANCE * own for own, other in losses)


def _race(workload: str, results: dict[str, Figures]) -> str:
    entrants = {name: results[name] for name in ENTRANTS if name in results}
    if not entrants:
        return ""
    ours = entrants.get(OURS)
    rows = []
    notes = [count_agreement(entrants)]
    for name, one in entrants.items():
        seconds = one["seconds_per_step"]
        rows.append(
            [
                name,
                f"{seconds:.3f}",
                f"{one['tokens'] / one['steps'] / seconds:,.0f}",
                _percent(_mfu(ours, seconds)) if ours else "",
                f"{seconds / ours['seconds_per_step']:.2f}x" if ours and name != OURS else "",
                f"{one['memory_gb']:.1f}",
                f"{one['losses'][0]:.4f}",
                f"{one['losses'][-1]:.4f}",
            ]
        )
        notes.append(f"{name}: {_settings(one)}.")
        if ours and name != PURE_BF16 and not _same_losses(workload, ours, one):
            notes.append(f"**The losses of {name} differ from lit-llm's by more than {LOSS_TOLERANCE:.0%}.**")
    columns = ["contestant", "s a step", "tokens/s", "MFU", "lit-llm's speed", "peak GB", "first loss", "last loss"]
    return section(f"{workload}: {WORKLOADS[workload].title}", columns, rows, notes)


def _settings(figures: Figures) -> str:
    if "trials" not in figures:
        return figures["settings"]
    sweep = "the fastest" if figures["sweep_finished"] else "**the sweep was cut short**; the fastest"
    return f"{sweep} of {len(figures['trials'])} trials had {figures['settings']}"


def _recipes(results: dict[str, Figures]) -> str:
    rows = [
        [name, f"{one['tokens_per_second']:,.0f}", _percent(one["mfu"]), f"{one['memory_gb']:.1f}"]
        for name, one in results.items()
    ]
    return section("recipes", ["recipe", "tokens/s", "MFU", "peak GB"], rows, []).strip() if rows else ""


def _forecasts(runs: Runs, figures: dict[str, Figures]) -> str:
    rows = []
    notes = set()
    for label, forecast in _below("forecast", figures).items():
        workload, _, gpu = label.partition("/")
        real_label = f"{workload}/{OURS}"
        real = figures.get(real_label)
        if real is None or forecast.get("seconds_per_step") is None:
            continue
        cells = [workload, forecast["path"]]
        for key in ("seconds_per_step", "memory_gb"):
            cells.append(f"{forecast[key]:.2f} / {real[key]:.2f} ({forecast[key] / real[key] - 1:+.0%})")
        cells.append(f"{_percent(forecast['mfu'])} / {_percent(_mfu(real, real['seconds_per_step']))}")
        cells.append(f"{forecast['micro_batch_tokens']:,} / {real['micro_batch_tokens']:,}")
        rows.append(cells)
        device = runs[real_label]["machine"]["device"]
        if gpu.upper() not in device.upper():
            notes.add(f"**The forecast is for {gpu}, and the run was on {device}. Forecast again with --gpu.**")
    columns = ["workload", "path", "s a step", "peak GB", "MFU", "micro-batch tokens: budget / largest"]
    return section("forecast / measured", columns, rows, sorted(notes)).strip() if rows else ""


def _rates(measured: Figures | None) -> str:
    if not measured:
        return ""
    rows = [[title, f"{measured[key]:.4g}", f"{assumed:g}"] for key, (title, assumed) in RATES.items()]
    return section("rates", ["rate", "measured", "the forecast's, for an H100"], rows, []).strip()


def _tests(selections: dict[str, Figures]) -> str:
    outcomes = {test: outcome for selection in selections.values() for test, outcome in selection.items()}
    if not outcomes:
        return ""
    rows = [[outcome, str(count)] for outcome, count in Counter(outcomes.values()).most_common()]
    failures = [f"**{test} {outcome}**" for test, outcome in outcomes.items() if outcome.startswith("failed")]
    return section("the gpu tests", ["outcome", "tests"], rows, failures).strip()


def _statuses(runs: Runs) -> str:
    rows = [
        [label, OK if run["status"] == OK else f"**{run['status']}**", f"{run['process_seconds']:.0f}"]
        for label, run in runs.items()
    ]
    return section("runs", ["run", "status", "seconds"], rows, []).strip()


def _targets(runs: Runs, sft: dict[str, Figures]) -> str:
    labels = [f"sft/{name}" for name in (OURS, BEST) if name in sft]
    if OURS not in sft or any(runs[label]["rehearsal"] for label in labels):
        return "The targets are not judged: lit-llm's sft has no figures from a GPU."
    ours = sft[OURS]
    mfu = _mfu(ours, ours["seconds_per_step"])
    lines = ["MFU is not judged: this GPU's peak is not known."]
    if mfu is not None:
        lines = [f"MFU is {mfu:.1%}. The target of {TARGET_MFU:.0%} is {'met' if mfu >= TARGET_MFU else 'missed'}."]

    theirs = sft.get(BEST)
    if not theirs or not theirs["sweep_finished"]:
        lines.append("The speed is not judged: TRL's sweep has not finished.")
    elif runs[f"sft/{OURS}"]["machine"] != runs[f"sft/{BEST}"]["machine"]:
        lines.append("The speed is not judged: the two ran on different machines.")
    elif not (_same_counts(ours, theirs) and _same_losses("sft", ours, theirs)):
        lines.append("The speed is not judged: the counts or the losses differ, so the work was not the same.")
    else:
        speed = theirs["seconds_per_step"] / ours["seconds_per_step"]
        outcome = "met" if speed >= TARGET_SPEED else "missed"
        lines.append(f"The speed is {speed:.2f}x TRL's best. The target of {TARGET_SPEED:g}x is {outcome}.")
    return "\n".join(lines)
