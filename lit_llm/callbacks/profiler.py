"""Runs PyTorch's profiler on chosen ranks and optimizer steps."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.profilers import PyTorchProfiler
from torch.profiler import ProfilerActivity, profile

from lit_llm import terminal
from lit_llm.callbacks.throughput import leave_untimed
from lit_llm.errors import first_line, require
from lit_llm.options import as_options
from lit_llm.storage import atomically

_SUMMARY_ROWS = 40


@dataclass(frozen=True)
class ProfileOptions:
    """What PyTorch's profiler records. It is off until `steps` names some.

    Attributes:
        steps: The optimizer steps to record, counted from 1, as in `[5, 6]`. Neighbours share a trace.
        ranks: The ranks that record them.
        shapes: Record the shapes of each operator's inputs.
        memory: Record what each operator allocates.
        stacks: Record Python's calls too, which makes a trace much larger.
    """

    steps: int | list[int] | None = None
    ranks: int | list[int] = 0
    shapes: bool = False
    memory: bool = False
    stacks: bool = False

    def __post_init__(self) -> None:
        steps = _as_set(self.steps)
        ranks = _as_set(self.ranks)
        require(min(steps, default=1) >= 1, f"profile.steps count from 1, so {self.steps} cannot be recorded")
        require(ranks and min(ranks) >= 0, f"profile.ranks takes one or more ranks from 0, not {self.ranks}")
        require(
            steps or not (self.shapes or self.memory or self.stacks or ranks != {0}),
            "profile has settings but no steps to record: set profile.steps, as in [5, 6]",
        )

    def require_fit(self, ranks: int, has_other_profiler: bool) -> None:
        """For a run of so many `ranks`, whose Trainer may start PyTorch's profiler too."""
        highest = max(_as_set(self.ranks))
        has = terminal.counted(ranks, "rank")
        require(highest < ranks, f"profile.ranks has {highest}, but the run has {has}, counted from 0")
        require(
            not (self.steps and has_other_profiler),
            "profile.steps and trainer.profiler both start PyTorch's profiler, which runs once at a time; drop one",
        )


class Profiler(L.Callback):
    """Writes a Chrome trace and a table of the costliest operators in `folder`, for each range of chosen steps."""

    def __init__(self, folder: str | Path, options: ProfileOptions) -> None:
        self.folder = Path(folder)
        self.options = as_options(ProfileOptions, options, "profile")
        self._steps = _as_set(self.options.steps)
        self._ranks = _as_set(self.options.ranks)
        self._recording: profile | None = None

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.options.require_fit(trainer.world_size, isinstance(trainer.profiler, PyTorchProfiler))  # type: ignore[attr-defined]

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        last = getattr(pl_module, "total_steps", math.inf)
        if beyond := sorted(step for step in self._steps if step > last):
            terminal.warn(f"profile.steps {beyond} will not be recorded, since the run ends at step {last:,}")

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        step = trainer.global_step + 1
        if self._recording is None and step in self._steps and trainer.global_rank in self._ranks:
            self._first = step
            self._on_cuda = trainer.strategy.root_device.type == "cuda"
            self._recording = profile(
                activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_cuda else [])],
                record_shapes=self.options.shapes,
                profile_memory=self.options.memory,
                with_stack=self.options.stacks,
                acc_events=True,
            )
            self._recording.start()
        self._latest = step

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step + 1 not in self._steps:
            self._write(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._write(trainer)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._write(trainer)

    def _write(self, trainer: L.Trainer) -> None:
        recording = self._recording
        self._recording = None
        if recording is None:
            return
        steps = f"step-{self._first}" if self._first == self._latest else f"steps-{self._first}-{self._latest}"
        trace = self.folder / f"rank-{trainer.global_rank}-{steps}.json"
        # Any rank may be the one that records, so these lines do not go by the first rank's `note`.
        try:
            recording.stop()
            with atomically(trace) as path:
                recording.export_chrome_trace(str(path))
            averages = recording.key_averages(group_by_input_shape=self.options.shapes)
            order = "self_device_time_total" if self._on_cuda else "self_cpu_time_total"
            trace.with_suffix(".txt").write_text(averages.table(order, _SUMMARY_ROWS), encoding="utf-8")
        except (OSError, RuntimeError) as error:
            terminal.err.print(f"Warning: the profile {trace} was not written: {first_line(error)}", style="yellow")
        else:
            terminal.err.print(f"Profile: {trace} opens in ui.perfetto.dev; its summary is the .txt", style="dim")
        leave_untimed(trainer)


def _as_set(numbers: int | list[int] | None) -> set[int]:
    return {numbers} if isinstance(numbers, int) else set(numbers or ())
