"""Saves checkpoints between optimizer steps, and keeps the newest few and the best."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint

from lit_llm.callbacks.throughput import leave_untimed
from lit_llm.checkpoint.io import link
from lit_llm.errors import require
from lit_llm.storage import remove

LAST, BEST = "last.ckpt", "best.ckpt"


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


class Checkpoints(Checkpoint):
    """Writes `step-N.ckpt` in `folder`, and makes `last.ckpt` a second name for the newest.

    A step that is validated is saved after that, so that a resumed run knows its best and its patience.
    """

    def __init__(self, folder: Path, options: CheckpointOptions) -> None:
        self.folder, self.options = folder, options
        self.best_loss, self.best_step = math.inf, 0
        self._is_due = False
        self._loop: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss, "best_step": self.best_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (self.folder / BEST).exists():  # or the run goes on in another folder, which needs a best of its own
            self.best_loss, self.best_step = state["best_loss"], state["best_step"]

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved_at = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        every, loop = self.options.every_n_steps, trainer.fit_loop
        self._loop = loop.state_dict()
        self._is_due = trainer.should_stop or bool(every and trainer.global_step % every == 0)
        if self._is_due and not loop.epoch_loop._should_check_val_fx(loop._data_fetcher):  # type: ignore[arg-type]
            self.save(trainer)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking or self._loop is None:
            return
        loss = float(trainer.callback_metrics["val/loss"])
        if is_best := self.options.best and loss < self.best_loss:
            self.best_loss, self.best_step = loss, trainer.global_step
        if self._is_due or trainer.should_stop:
            self.save(trainer, is_best)
        elif is_best:
            self._write(trainer, self.folder / BEST)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.save(trainer)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        # Whenever it is written, a checkpoint resumes from the end of its step: Lightning gets that case right.
        if self._loop is not None:
            checkpoint["loops"]["fit_loop"] = self._loop

    def save(self, trainer: L.Trainer, is_best: bool = False) -> None:
        """Save the current step, unless that is done."""
        if trainer.global_step == self._saved_at:
            return
        path = self.folder / f"step-{trainer.global_step:06}.ckpt"
        self._write(trainer, path)
        self._saved_at = trainer.global_step
        if trainer.is_global_zero:
            for name in (BEST, LAST) if is_best else (LAST,):
                link(path, self.folder / name)
            # Later steps are from before a resume at an earlier one, and are not this run's to delete.
            own = [one for one in by_step(self.folder) if _step(one) <= trainer.global_step]
            for old in own[: -self.options.keep]:
                remove(old)

    def _write(self, trainer: L.Trainer, path: Path) -> None:
        if trainer.is_global_zero:
            for leftover in self.folder.glob(".*.ckpt.*"):  # from a run that was killed while it saved
                remove(leftover)
        trainer.save_checkpoint(path, weights_only=False)
        leave_untimed(trainer)


def by_step(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*.ckpt") if math.isfinite(_step(path))), key=_step)


def _step(path: Path) -> float:
    number = path.stem.removeprefix("step-")
    return int(number) if number.isdecimal() else math.inf
