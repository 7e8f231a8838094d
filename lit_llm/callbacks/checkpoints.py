"""Saves checkpoints between optimizer steps, and keeps the newest few and the best."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning as L

from lit_llm import terminal
from lit_llm.callbacks.throughput import leave_untimed
from lit_llm.callbacks.validation import is_unscheduled
from lit_llm.checkpoint.format import SAVER_KEY, BestValidation, Checkpoint
from lit_llm.checkpoint.io import DamagedCheckpoint, link
from lit_llm.compat.lightning import is_stopping, validation_is_due
from lit_llm.errors import require
from lit_llm.run_folder import CheckpointFolder
from lit_llm.storage import remove, replace
from lit_llm.trainer_settings import Monitor


@dataclass(frozen=True)
class CheckpointOptions:
    """When to save. There is always a checkpoint at the end, unless `trainer.enable_checkpointing` is false.

    Attributes:
        every_n_steps: Also save after every so many optimizer steps.
        keep: How many of the newest checkpoints to keep.
        best: Also keep `best.ckpt`, from the validation with the best `validation.monitor`.
    """

    every_n_steps: int | None = None
    keep: int = 2
    best: bool = True

    def __post_init__(self) -> None:
        require(self.every_n_steps is None or self.every_n_steps > 0, "checkpoint.every_n_steps must be at least 1")
        require(self.keep > 0, "checkpoint.keep must be at least 1; to save none, set trainer.enable_checkpointing")


class CheckpointSaver(L.pytorch.callbacks.Checkpoint):
    """Writes `step-N.ckpt` in a run's `checkpoints` folder, and makes `last.ckpt` a second name for the newest.

    A step that is validated is saved after that, so that a resumed run knows its best and its patience.
    """

    def __init__(self, folder: Path, options: CheckpointOptions) -> None:
        self.folder = CheckpointFolder(folder)
        self.options = options
        self.best = BestValidation()
        self._is_due = False
        self._has_stepped = False
        self._keeps_best = False  # whether the folder's best.ckpt is this run's, and judged as it judges now

    @property
    def state_key(self) -> str:
        return SAVER_KEY

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.best)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After a step back, or a start with `checkpoint.best` off, best.ckpt is not the one that `state` means."""
        self.best = BestValidation(**state)
        if not self.best.best_step:
            return
        self._keeps_best = self._best_in_folder() == self.best
        if self.options.best and not self._keeps_best:
            lost = f"the best checkpoint so far, of step {self.best.best_step:,}, is not in {self.folder.path}"
            terminal.warn(f"{lost}; the best is now chosen from the validations to come")
            self.best = BestValidation()

    def _best_in_folder(self) -> BestValidation | None:
        try:
            return Checkpoint.read(self.folder.best).best_validation if self.folder.best.exists() else None
        except DamagedCheckpoint:
            terminal.warn(f"{self.folder.best} is damaged")
            return None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved_at = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        is_foreign = not self._has_stepped and not self._keeps_best and self.folder.best.exists()
        if is_foreign and trainer.is_global_zero:
            replace(self.folder.best, self.folder.earlier_best)
        self._has_stepped = True
        every = self.options.every_n_steps
        self._is_due = is_stopping(trainer) or bool(every and trainer.global_step % every == 0)
        if self._is_due and not validation_is_due(trainer):
            self.save(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking or not self._has_stepped:
            return
        loss = float(trainer.callback_metrics["val/loss"])
        cost = _cost(trainer)
        # A metric such as exact match often ties, and then the lower loss wins.
        is_better = not self.best.best_step or (cost, loss) < (self.best.best_cost, self.best.best_loss)
        is_best = is_better and math.isfinite(loss)
        if is_unscheduled(trainer):
            # An unbroken run has no such validation. This step stands in only until a scheduled one has a best.
            is_best = is_best and not self.best.best_step
        elif is_best:
            self.best = BestValidation(loss, trainer.global_step, cost)
        writes_best = is_best and self.options.best
        if self._is_due or is_stopping(trainer):
            self.save(trainer, writes_best)
        elif writes_best:
            self._write(trainer, self.folder.best)
            if trainer.is_global_zero:  # so that after a kill, the best is never from steps that the run has lost
                link(self.folder.best, self.folder.last)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.save(trainer)

    def save(self, trainer: L.Trainer, is_best: bool = False) -> None:
        """Save the current step, unless that is done."""
        if trainer.global_step == self._saved_at:
            return
        path = self.folder.at_step(trainer.global_step)
        self._write(trainer, path)
        self._saved_at = trainer.global_step
        if not trainer.is_global_zero:
            return
        if is_best:
            link(path, self.folder.best)
        link(path, self.folder.last)
        # Later steps are from before a resume at an earlier one, and are not this run's to delete.
        own = [one for step, one in self.folder.by_step().items() if step <= trainer.global_step]
        for old in own[: -self.options.keep]:
            remove(old)

    def _write(self, trainer: L.Trainer, path: Path) -> None:
        if trainer.is_global_zero:
            for leftover in self.folder.path.glob(".*.ckpt.*"):  # from a run that was killed while it saved
                remove(leftover)
        trainer.save_checkpoint(path, weights_only=False)
        leave_untimed(trainer)


def _cost(trainer: L.Trainer) -> float:
    monitor = Monitor.of(trainer)
    if monitor.name == "loss":
        return 0.0
    value = float(trainer.callback_metrics[monitor.tag])
    return value if monitor.lower_is_better else -value
