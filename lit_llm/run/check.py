"""Finds out whether a run will work and fit, without loading any weights."""

import math
import re
from pathlib import Path
from typing import Any

from lit_llm import terminal
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.resume import keep_released_defaults
from lit_llm.errors import UserError, require
from lit_llm.forecast.gpus import gpu_named
from lit_llm.forecast.memory import SHARE_TO_FILL, gigabytes, rough_line
from lit_llm.model.moe import Routers
from lit_llm.model.self_check import require_as_asked
from lit_llm.run import report
from lit_llm.run.config import RunConfig
from lit_llm.run.dry_run import DryRun
from lit_llm.run.problems import Problems, cheap_problems, check_callbacks
from lit_llm.run.remedies import Search, too_large_message
from lit_llm.training import preflight

_UNITS = {"": 1e9, "G": 1e9, "GB": 1e9, "GIB": 2**30, "M": 1e6, "MB": 1e6, "MIB": 2**20, "TB": 1e12, "KB": 1e3}
# The keys of `--json`, each null where it is not known.
_FIGURES = (
    *("rows", "steps", "steps_per_epoch", "cycles", "path", "micro_batch_tokens", "largest_micro_batch"),
    *("memory_gb", "memory_parts_gb", "disk_gb", "fits_with", "mfu", "seconds_per_step", "hours", "note"),
)
_PART_LABELS = {"working_weights": "working weights", "scoring": "logits and temporaries"}


class Findings:
    """Goes as far as the problems allow. `lines` are for people, and `figures` for programs."""

    def __init__(self, objective_settings: dict[str, Any] | None = None) -> None:
        self._objective_settings = objective_settings or {}
        self.problems = Problems()
        self.lines: dict[str, str] = {}
        self.figures: dict[str, Any] = dict.fromkeys(_FIGURES)

    def examine(
        self, config: RunConfig, ckpt_path: str | Path | None, gpu_name: str | None, device_memory: str | None
    ) -> None:
        self.problems += cheap_problems(config, ckpt_path, needs_weights=gpu_name is None)
        with self.problems.noted():
            gpu = None if gpu_name is None else gpu_named(gpu_name)
            self._examine(DryRun(config, _size(device_memory) or (gpu.memory if gpu else None), gpu), ckpt_path)

    def _examine(self, dry_run: DryRun, ckpt_path: str | Path | None) -> None:
        noted = self.problems.noted
        config = dry_run.config
        folder = config.named_folder
        path = None
        with noted():
            if folder:
                folder.require_unclaimed()
            path = config.checkpoint_to_resume(ckpt_path, folder)
            if path is not None:
                keep_released_defaults(Checkpoint.read(path), config.model)
        with noted():
            self.lines["Model"] = report.model_line(config.model, config.model.counts)
            model = config.model.active_set.model
            self.lines |= report.tuning_lines(config.model.tuning.summary(model), model)
            self.lines |= report.frozen_lines(config.model)
        with noted():
            self._data(config, path)
        with noted():
            dry_run.require_devices()
        can_launch = False
        with noted():
            preflight.check_strategy(config.model, dry_run.trainer_settings, dry_run.backend)
            can_launch = True
            preflight.warn_of_rounding(dry_run.trainer_settings.precision)
            check_callbacks(dry_run)
        if "Rows" in self.lines:
            with noted():
                self._steps(dry_run, path)
            with noted():
                self._start(dry_run, path)
        if can_launch and {"Model", "Steps"} <= self.lines.keys() and dry_run.steps:
            with noted(), terminal.err.status("Tracing a step"):
                self._path(dry_run)
                self._memory(dry_run)
                if dry_run.gpu:
                    self._time(dry_run)
            with noted():
                self._disk(dry_run, folder.path if folder else Path("runs"))

    def _data(self, config: RunConfig, path: Path | None) -> None:
        data = config.data
        try:
            config.prepare_data(path, "fit")
        finally:
            if hasattr(data, "prepared"):
                counts = data.prepared.row_counts
                self.figures["rows"] = {"read": counts.read, **vars(counts)}
        self.lines["Rows"] = report.rows_line(data.prepared)
        with self.problems.noted():
            preflight.check_data(config.model, data.prepared)
        config.require_validation_rows()

    def _steps(self, dry_run: DryRun, path: Path | None) -> None:
        settings = dry_run.config.model
        steps = dry_run.steps
        self.lines["Tokens"] = report.tokens_line(dry_run.config.data.prepared, dry_run.plan)
        self.lines["Steps"] = report.steps_line(settings, dry_run.plan, steps)
        self.figures |= {
            "steps": steps if math.isfinite(steps) else None,
            "steps_per_epoch": dry_run.plan.steps_per_epoch,
        }
        active_set = settings.active_set
        active_set.plan(steps)
        if path is not None:
            active_set.load_state(Checkpoint.read(path).active_set_state)
        self.lines |= report.turns_line(active_set, steps)
        self.figures["cycles"] = active_set.cycles(steps)
        preflight.check_schedule(settings.schedule, active_set, steps)

    def _start(self, dry_run: DryRun, path: Path | None) -> None:
        resumption = dry_run.check_start(path, self._objective_settings)
        if resumption:
            self.lines["Resume"] = f"after step {resumption.step:,}, from {path}"
            resumption.announce()

    def _path(self, dry_run: DryRun) -> None:
        trainer_settings = dry_run.trainer_settings
        total, free = dry_run.memory
        name = dry_run.gpu.name if dry_run.gpu else trainer_settings.device.upper()
        size = f"of {gigabytes(total)}" if dry_run.planned_memory else f"with {gigabytes(free)} free"
        strategy = f", {dry_run.backend.name}" if trainer_settings.ranks > 1 else ""
        self.lines["Device"] = f"{trainer_settings.ranks} x {name} {size}; {trainer_settings.precision}{strategy}"
        tracer = dry_run.memory_estimate.tracer
        forward = tracer.forward
        for line in forward.fallbacks:
            terminal.note(line)
        for frozen, its_tracer in zip(tracer.frozen_models, tracer.frozen, strict=True):
            for line in (line for line in its_tracer.forward.fallbacks if line not in forward.fallbacks):
                terminal.note(f"For the {frozen.role}: {line}")
        self.figures["path"] = "tree" if tracer.supports_trees else "plain"
        settings = dry_run.config.model
        with self.problems.noted():
            require_as_asked(forward, settings.attention, settings.fused_kernels)
            preflight.check_routers(settings, Routers.of(forward.model))

    def _memory(self, dry_run: DryRun) -> None:
        needed = sum(dry_run.parts.values())
        budget = dry_run.splitter.micro_batch_tokens
        largest = dry_run.largest_micro_batch
        self.lines["Batches"] = f"micro-batches of up to {budget:,} tokens; the largest has {largest:,}"
        if largest > budget:
            self.lines["Batches"] += ", since an example or a shared prefix is never split"
        parts = {_PART_LABELS.get(name, name): size for name, size in dry_run.parts.items() if size}
        by_part = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items())
        self.lines["Memory"] = f"about {gigabytes(needed)} a device: {by_part}"
        self.figures |= {
            "micro_batch_tokens": budget,
            "largest_micro_batch": largest,
            "memory_gb": round(needed / 1e9, 3),
            "memory_parts_gb": {name: round(size / 1e9, 3) for name, size in dry_run.parts.items()},
        }
        if dry_run.memory_estimate.why_rough:
            terminal.warn(rough_line(dry_run.memory_estimate.why_rough))
        _, room = dry_run.memory
        is_for_other_machines = dry_run.config.ray.address and not dry_run.planned_memory
        if needed > room and not is_for_other_machines:
            remedies = Search(dry_run, SHARE_TO_FILL * room).remedies()
            self.figures["fits_with"] = [remedy.flags for remedy in remedies]
            self.problems.append(too_large_message(needed, room, remedies))

    def _time(self, dry_run: DryRun) -> None:
        speed = dry_run.speed
        if speed is None:
            self.lines["Time"] = "no forecast, since the model cannot be traced"
            return
        hours = dry_run.hours if math.isfinite(dry_run.hours) else None
        in_all = "" if hours is None else f", and {_duration(hours)} in all"
        if hours is not None and dry_run.config.model.has_reference:
            in_all += ", with the reference pass"
        self.lines["Time"] = f"{speed.seconds_per_step:.3g} s a step at {speed.mfu:.0%} MFU{in_all}"
        left_out = "communication, " if dry_run.trainer_settings.ranks > 1 else ""
        tuning = dry_run.config.model.tuning
        if tuning.changes_active_set and tuning.quantizes:
            left_out += "the master weights' copies at each exchange, "
        self.lines["Note"] = (
            f"This is a forecast from a trace, not a measurement. It leaves out the CPU's time, {left_out}"
            "validation and checkpoints."
        )
        self.figures |= {"mfu": round(speed.mfu, 4), "seconds_per_step": speed.seconds_per_step, "hours": hours}
        self.figures["note"] = self.lines["Note"]

    def _disk(self, dry_run: DryRun, folder: Path) -> None:
        needed = dry_run.disk_needed
        free = dry_run.disk_free(folder)
        self.lines["Disk"] = f"up to {gigabytes(needed)} for checkpoints and the export; {gigabytes(free)} free here"
        self.figures["disk_gb"] = round(needed / 1e9, 3)
        advice = "lower checkpoint.keep, or choose another trainer.default_root_dir"
        # A run that is planned for a GPU that is not here is for another machine's disk too.
        require(
            needed <= free or dry_run.planned_memory,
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
