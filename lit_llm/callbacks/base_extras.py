"""Keeps in the run folder what an export needs of the base, beside the weights that the checkpoints hold."""

from pathlib import Path
from typing import Any

import lightning as L

from lit_llm import terminal
from lit_llm.callbacks.module_view import view_of
from lit_llm.errors import first_line
from lit_llm.model.base_folder import download_extras


class BaseExtras(L.Callback):
    """Acts before the first step. A run whose checkpoints leave the base's weights out needs its base anyway."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._is_done = False

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        policy = view_of(pl_module).policy
        is_kept = self._is_done or (trainer.global_step > 0 and self.folder.exists())
        self._is_done = True
        if is_kept or policy.unsaved or not trainer.is_global_zero:
            return
        download_extras(policy.source)
        base = policy.base_folder()
        try:
            if base:
                base.keep(self.folder)
        except Exception as error:  # safetensors has an error of its own for a full disk
            terminal.warn(f"{self.folder} could not be written, so keep the base for the export: {first_line(error)}")
