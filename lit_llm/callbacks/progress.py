"""One progress bar for a whole run, in optimizer steps."""

import datetime
import math
import time
from collections import deque
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import BarColumn, Progress, TextColumn

from lit_llm import terminal
from lit_llm.callbacks.module_view import view_of

_LINES = 20
_SECONDS_BETWEEN_LINES = 60
# The time left follows the latest steps: as many as took this long, within these bounds.
_RECENT_SECONDS = 60
_FEWEST_RECENT_STEPS = 3
_MOST_RECENT_STEPS = 20


class StepProgress(ProgressBar):
    """Shows loss, speed and time left. Where the output is no terminal, it prints a line now and then instead."""

    def __init__(self) -> None:
        super().__init__()
        columns = TextColumn("{task.description}"), BarColumn(bar_width=20), TextColumn("{task.fields[status]}")
        self._bar = Progress(*columns, console=terminal.out, transient=True, disable=not terminal.out.is_terminal)
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False
        self._bar.disable = True

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._total = view_of(pl_module).total_steps
        first = trainer.global_step
        self._printed = time.monotonic()
        self._step_ends = deque([self._printed], maxlen=_MOST_RECENT_STEPS + 1)
        total = self._total if math.isfinite(self._total) else None
        self._task = self._bar.add_task(self._place(first), total=total, completed=first, status="")
        self._bar.start()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        step = trainer.global_step
        now = time.monotonic()
        metrics = trainer.callback_metrics
        status = f"loss {metrics['train/loss']:.4f}  {metrics['perf/tokens_per_second']:,.0f} tokens/s"
        if step < self._total < math.inf:
            left = self._seconds_per_step(now) * (self._total - step)
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(self._task, description=self._place(step), completed=step, status=status)
        is_due = step % max(min(self._total, 1e9) // _LINES, 1) == 0 or now - self._printed > _SECONDS_BETWEEN_LINES
        if self._enabled and (step == self._total or (self._bar.disable and is_due)):
            terminal.out.print(f"{self._place(step)}  {status}")
            self._printed = now

    def _seconds_per_step(self, now: float) -> float:
        ends = self._step_ends
        ends.append(now)
        while len(ends) > _FEWEST_RECENT_STEPS + 1 and now - ends[0] > _RECENT_SECONDS:
            ends.popleft()
        return (now - ends[0]) / (len(ends) - 1)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        total = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        total = trainer.num_sanity_val_batches if trainer.sanity_checking else total
        self._scoring = self._bar.add_task("scoring", total=sum(total) if isinstance(total, list) else total, status="")
        self._bar.start()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._bar.advance(self._scoring)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._bar.remove_task(self._scoring)
        if not self._bar.tasks:
            self._stop()

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _stop(self, *_: Any, **__: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    on_train_end = on_exception = _stop

    def _place(self, step: int) -> str:
        return f"step {step:,}/{self._total:,}" if math.isfinite(self._total) else f"step {step:,}"
