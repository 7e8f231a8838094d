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
from lit_llm.cli import report, start
from lit_llm.cli.forecast import Forecast
from lit_llm.cli.inspection import Problems, cheap_problems
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import UserError, require
from lit_llm.footprint import gigabytes
from lit_llm.objectives import preflight
from lit_llm.secrets import scrub_text

_UNITS = {"": 1e9, "G": 1e9, "GB": 1e9, "GIB": 2**30, "M": 1e6, "MB": 1e6, "MIB": 2**20, "TB": 1e12, "KB": 1e3}


def add_device_memory(parser: LightningArgumentParser) -> None:
    parser.add_argument("--device-memory", type=str, help="Plan for a card of this size that is not here, as in 80GB.")


def _add_options(parser: LightningArgumentParser) -> None:
    add_device_memory(parser)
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
        self.figures: dict[str, Any] = dict.fromkeys(("rows", "steps", "memory_gb"))

    def examine(self, cli: CommandLine) -> None:
        self.problems += cheap_problems(cli)
        forecast, noted, module = Forecast(cli, _size(cli.config.device_memory)), self.problems.noted, cli.model
        folder, path = start.named_folder(cli), None
        with noted():
            path = start.resume_from(cli.config_init.ckpt_path, folder) if folder else None
        with noted():
            self.lines["Model"] = report.model_line(module, forecast.footprint.census)
        with noted():
            self._data(cli, path)
        with noted():
            forecast.require_devices()
        with noted():
            preflight.check_launch(forecast.launch, forecast.engine, module)
            preflight.warn_of_rounding(forecast.launch)
        if "Rows" in self.lines:
            with noted():
                self._steps(cli, forecast)
        if {"Model", "Steps"} <= self.lines.keys():
            with noted():
                self._memory(forecast)
            with noted():
                self._disk(forecast, folder.path if folder else Path("runs"))

    def _data(self, cli: CommandLine, path: Path | None) -> None:
        data, options = cli.datamodule, cli.config_init
        try:
            start.prepare_data(cli, path, "fit")
        finally:
            if hasattr(data, "prepared"):
                account = data.prepared.account
                self.figures["rows"] = {"read": account.read, **vars(account)}
        self.lines["Rows"] = report.rows_line(data.prepared)
        with self.problems.noted():
            preflight.check_fit(cli.model.origin, data.prepared)
        options.validation.require_rows(len(data.prepared.splits["validation"]), options.export.checkpoint == "best")

    def _steps(self, cli: CommandLine, forecast: Forecast) -> None:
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

    def _memory(self, forecast: Forecast) -> None:
        launch, parts, (total, free) = forecast.launch, forecast.parts, forecast.memory
        size = f"of {gigabytes(total)}, as given" if forecast.stand_in else f"with {gigabytes(free)} free"
        strategy = f", {forecast.engine.name}" if launch.ranks > 1 else ""
        self.lines["Device"] = f"{launch.ranks} x {launch.device.upper()} {size}; {launch.precision}{strategy}"
        self.lines["Passes"] = f"the largest has {forecast.largest_pass:,} tokens"
        by_part = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items())
        self.lines["Memory"] = f"about {gigabytes(sum(parts.values()))} a device: {by_part}"
        self.figures |= {
            "largest_micro_batch": forecast.largest_pass,
            "memory_gb": round(sum(parts.values()) / 1e9, 3),
            "memory_parts_gb": {name: round(size / 1e9, 3) for name, size in parts.items()},
        }
        forecast.require_room()

    def _disk(self, forecast: Forecast, folder: Path) -> None:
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
