"""`lit-llm check`, and `fit --dry-run`."""

import json
import math
import re
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from lit_llm import terminal
from lit_llm.cli import start
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import UserError, require
from lit_llm.forecast.gpus import GPUS, gpu_named
from lit_llm.forecast.memory import SHARE_TO_FILL, gigabytes, rough_line
from lit_llm.run import report
from lit_llm.run.dry_run import DryRun
from lit_llm.run.problems import Problems, cheap_problems
from lit_llm.run.remedies import Search, too_large_message
from lit_llm.secrets import scrub_text
from lit_llm.training import preflight

_UNITS = {"": 1e9, "G": 1e9, "GB": 1e9, "GIB": 2**30, "M": 1e6, "MB": 1e6, "MIB": 2**20, "TB": 1e12, "KB": 1e3}
# The keys of `--json`, each null where it is not known.
_FIGURES = (
    *("rows", "steps", "steps_per_epoch", "path", "micro_batch_tokens", "largest_micro_batch"),
    *("memory_gb", "memory_parts_gb", "disk_gb", "fits_with", "mfu", "seconds_per_step", "hours", "note"),
)
_PART_LABELS = {"working_weights": "working weights", "scoring": "logits and temporaries"}


def add_stand_in_options(parser: LightningArgumentParser) -> None:
    names = ", ".join(gpu.name for gpu in GPUS)
    parser.add_argument("--gpu", type=str, help=f"Forecast memory and time on a GPU that need not be here: {names}.")
    parser.add_argument("--device-memory", type=str, help="Plan for a GPU of this size that is not here, as in 80GB.")


def _add_options(parser: LightningArgumentParser) -> None:
    add_stand_in_options(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def check(arguments: list[str]) -> None:
    found, as_json = Findings(), "--json" in arguments
    with redirect_stdout(sys.stderr) if as_json else nullcontext(), found.problems.noted():
        found.examine(CommandLine("check", arguments, _add_options))
    if as_json:
        print(json.dumps({"ok": not found.problems, "problems": list(map(scrub_text, found.problems))} | found.figures))
    elif found.lines:
        report.print_table(**found.lines)
    require(not found.problems, str(found.problems))
    if not as_json:
        terminal.out.print("No problem was found.", style="green")


def dry_run(cli: CommandLine, config: str) -> None:
    print(config, end="")
    found = Findings()
    found.examine(cli)
    # As comments, so that the whole output is a config.
    print("\n" + "\n".join(f"# {label:<9}{terminal.visible(text)}" for label, text in found.lines.items()))
    require(not found.problems, str(found.problems))


class Findings:
    """Goes as far as the problems allow. `lines` are for people, and `figures` for programs."""

    def __init__(self) -> None:
        self.problems, self.lines = Problems(), dict[str, str]()
        self.figures: dict[str, Any] = dict.fromkeys(_FIGURES)

    def examine(self, cli: CommandLine) -> None:
        self.problems += cheap_problems(cli)
        gpu = None if cli.config.gpu is None else gpu_named(cli.config.gpu)
        forecast = DryRun(cli, _size(cli.config.device_memory) or (gpu.memory if gpu else None), gpu)
        noted = self.problems.noted
        module = cli.model
        folder, path = start.named_folder(cli), None
        with noted():
            path = start.resume_from(cli.config_init.ckpt_path, folder) if folder else None
        with noted():
            self.lines["Model"] = report.model_line(module, module.outline[0])
        with noted():
            self._data(cli, path)
        with noted():
            forecast.require_devices()
        can_launch = False
        with noted():
            preflight.check_launch(forecast.trainer_settings, forecast.backend, module)
            can_launch = True
            preflight.warn_of_rounding(forecast.trainer_settings)
        if "Rows" in self.lines:
            with noted():
                self._steps(cli, forecast)
        if can_launch and {"Model", "Steps"} <= self.lines.keys():
            with noted(), terminal.err.status("Tracing a step"):
                self._path(forecast)
                self._memory(forecast)
                if gpu:
                    self._time(forecast)
            with noted():
                self._disk(forecast, folder.path if folder else Path("runs"))

    def _data(self, cli: CommandLine, path: Path | None) -> None:
        data, options = cli.datamodule, cli.config_init
        try:
            start.prepare_data(cli, path, "fit")
        finally:
            if hasattr(data, "prepared"):
                account = data.prepared.row_counts
                self.figures["rows"] = {"read": account.read, **vars(account)}
        self.lines["Rows"] = report.rows_line(data.prepared)
        with self.problems.noted():
            preflight.check_fit(cli.model.source, data.prepared)
        options.validation.require_rows(len(data.prepared.splits["validation"]), options.export.checkpoint == "best")

    def _steps(self, cli: CommandLine, forecast: DryRun) -> None:
        steps = forecast.steps
        self.lines["Tokens"] = report.tokens_line(cli.datamodule.prepared, forecast.plan)
        self.lines["Steps"] = report.steps_line(cli.model, forecast.plan, steps)
        self.figures |= {
            "steps": steps if math.isfinite(steps) else None,
            "steps_per_epoch": forecast.plan.steps_per_epoch,
        }
        preflight.check_schedule(cli.model.schedule, steps)
        if "Model" in self.lines and (caution := cli.model.outline[1].caution(steps)):
            terminal.warn(caution)

    def _path(self, forecast: DryRun) -> None:
        trainer_settings = forecast.trainer_settings
        total, free = forecast.memory
        name = forecast.gpu.name if forecast.gpu else trainer_settings.device.upper()
        size = f"of {gigabytes(total)}" if forecast.stand_in else f"with {gigabytes(free)} free"
        strategy = f", {forecast.backend.name}" if trainer_settings.ranks > 1 else ""
        self.lines["Device"] = f"{trainer_settings.ranks} x {name} {size}; {trainer_settings.precision}{strategy}"
        forward = forecast.memory_estimate.tracer.forward
        for line in forward.fallbacks:
            terminal.note(line)
        self.figures["path"] = "tree" if forward.supports_trees else "plain"

    def _memory(self, forecast: DryRun) -> None:
        needed = sum(forecast.parts.values())
        budget = forecast.splitter.micro_batch_tokens
        largest = forecast.largest_micro_batch
        self.lines["Batches"] = f"micro-batches of up to {budget:,} tokens; the largest has {largest:,}"
        if largest > budget:
            self.lines["Batches"] += ", since an example or a shared prefix is never split"
        parts = {_PART_LABELS.get(name, name): size for name, size in forecast.parts.items() if size}
        by_part = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items())
        self.lines["Memory"] = f"about {gigabytes(needed)} a device: {by_part}"
        self.figures |= {
            "micro_batch_tokens": budget,
            "largest_micro_batch": largest,
            "memory_gb": round(needed / 1e9, 3),
            "memory_parts_gb": {name: round(size / 1e9, 3) for name, size in forecast.parts.items()},
        }
        if forecast.memory_estimate.why_rough:
            terminal.warn(rough_line(forecast.memory_estimate.why_rough))
        _, room = forecast.memory
        is_for_other_machines = forecast.cli.config_init.ray.address and not forecast.stand_in
        if needed > room and not is_for_other_machines:
            remedies = Search(forecast, SHARE_TO_FILL * room).remedies()
            self.figures["fits_with"] = [remedy.flags for remedy in remedies]
            self.problems.append(too_large_message(needed, room, remedies))

    def _time(self, forecast: DryRun) -> None:
        speed = forecast.speed
        if speed is None:
            self.lines["Time"] = "no forecast, since the model cannot be traced"
            return
        hours = forecast.hours if math.isfinite(forecast.hours) else None
        in_all = "" if hours is None else f", and {_duration(hours)} in all"
        if hours is not None and forecast.cli.model.needs_reference_pass:
            in_all += ", with the reference pass"
        self.lines["Time"] = f"{speed.seconds_per_step:.3g} s a step at {speed.mfu:.0%} MFU{in_all}"
        left_out = "communication, " if forecast.trainer_settings.ranks > 1 else ""
        self.lines["Note"] = (
            f"This is a forecast from a trace, not a measurement. It leaves out the CPU's time, {left_out}"
            "validation and checkpoints."
        )
        self.figures |= {"mfu": round(speed.mfu, 4), "seconds_per_step": speed.seconds_per_step, "hours": hours}
        self.figures["note"] = self.lines["Note"]

    def _disk(self, forecast: DryRun, folder: Path) -> None:
        needed, free = forecast.disk_needed, forecast.disk_free(folder)
        self.lines["Disk"] = f"up to {gigabytes(needed)} for checkpoints and the export; {gigabytes(free)} free here"
        self.figures["disk_gb"] = round(needed / 1e9, 3)
        advice = "lower checkpoint.keep, or choose another trainer.default_root_dir"
        # With a stand-in card, the run is for another machine and its disk.
        require(
            needed <= free or forecast.stand_in,
            f"the run needs {gigabytes(needed)} of disk, and {folder} has {gigabytes(free)}; {advice}",
        )


def _size(written: str | None) -> float | None:
    if written is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*) ?([A-Z]*)", written.strip().upper())
    if not found or found[2] not in _UNITS or not float(found[1]):
        raise UserError(f"--device-memory is a size such as 80GB, not {written}")
    return float(found[1]) * _UNITS[found[2]]


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{hours * 60:.0f} minutes" if hours * 60 >= 2 else f"{hours * 3600:.3g} seconds"
