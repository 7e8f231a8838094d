"""Saves checkpoints between optimizer steps, and keeps the newest few and the best."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning as L

from lit_llm.callbacks.throughput import leave_untimed
from lit_llm.checkpoint.format import SAVER_KEY, BestValidation, Checkpoint
from lit_llm.checkpoint.io import link
from lit_llm.compat.lightning import validation_is_due
from lit_llm.errors import require
from lit_llm.run_folder import CheckpointFolder
from lit_llm.storage import remove


@dataclass(frozen=True)
class CheckpointOptions:
    """When to save. There is always a checkpoint at the end, unless `trainer.enable_checkpointing` is false.

    Attributes:
        every_n_steps: Also save after every so many optimizer steps.
        keep: How many of the newest checkpoints to keep.
        best: Also keep `best.ckpt`, from the validation with the lowest loss.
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
        self._fit_loop: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        return SAVER_KEY

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.best)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.folder.best.exists():  # or the run goes on in another folder, which needs a best of its own
            self.best = BestValidation(**state)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved_at = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        every = self.options.every_n_steps
        self._fit_loop = trainer.fit_loop.state_dict()
        self._is_due = trainer.should_stop or bool(every and trainer.global_step % every == 0)
        if self._is_due and not validation_is_due(trainer):
            self.save(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking or self._fit_loop is None:
            return
        loss = float(trainer.callback_metrics["val/loss"])
        is_best = self.options.best and loss < self.best.best_loss
        if is_best:
            self.best = BestValidation(loss, trainer.global_step)
        if self._is_due or trainer.should_stop:
            self.save(trainer, is_best)
        elif is_best:
            self._write(trainer, self.folder.best)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.save(trainer)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        # Whenever it is written, a checkpoint resumes from the end of its step: Lightning gets that case right.
        if self._fit_loop is not None:
            Checkpoint(checkpoint).write_fit_loop(self._fit_loop)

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
