"""Saves checkpoints between optimizer steps, and keeps the newest few."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_llm.callbacks.throughput import Throughput
from lit_llm.errors import require
from lit_llm.storage import atomically

LAST = "last.ckpt"


@dataclass(frozen=True)
class CheckpointOptions:
    """When to save. There is always a checkpoint at the end, unless `trainer.enable_checkpointing` is false.

    Attributes:
        every_n_steps: Also save after every so many optimizer steps.
        keep: How many of the newest checkpoints to keep.
    """

    every_n_steps: int | None = None
    keep: int = 2

    def __post_init__(self) -> None:
        require(self.every_n_steps is None or self.every_n_steps > 0, "checkpoint.every_n_steps must be at least 1")
        require(self.keep > 0, "checkpoint.keep must be at least 1; to save none, set trainer.enable_checkpointing")


class Checkpoints(Checkpoint):
    """Writes `step-N.ckpt` files in `folder`, and makes `last.ckpt` a second name for the newest."""

    def __init__(self, folder: Path, options: CheckpointOptions) -> None:
        self.folder, self.options = folder, options

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _StreamingIO()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved_at = trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        every = self.options.every_n_steps
        if trainer.should_stop or (every and trainer.global_step % every == 0):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.global_step != self._saved_at:
            self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        path = self.folder / f"step-{trainer.global_step:06}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_at = trainer.global_step
        if trainer.is_global_zero:
            with atomically(self.folder / LAST) as last:
                try:
                    last.hardlink_to(path)
                except OSError:  # some network and FAT file systems have no links
                    shutil.copyfile(path, last)
            # Later steps are from before a resume at an earlier one, and are not this run's to delete.
            own = [one for one in sorted(self.folder.glob("step-*.ckpt"), key=_step) if _step(one) <= _step(path)]
            for old in own[: -self.options.keep]:
                old.unlink()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Throughput):
                callback.restart()


def _step(path: Path) -> float:
    number = path.stem.removeprefix("step-")
    return int(number) if number.isdecimal() else float("inf")


class _StreamingIO(TorchCheckpointIO):
    """Writes straight to disk, where Lightning first makes a copy of the whole checkpoint in memory."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        with atomically(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
