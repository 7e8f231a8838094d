"""The base class of lit-llm's loggers."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import Logger
from torch import nn


class RunLogger(Logger):
    """A logger that belongs to a run folder, and continues the folder's logs when the run is resumed."""

    name = version = ""  # Lightning puts its default checkpoints under a logger's folder, name and version

    def __init__(self, folder: str | Path, resumed_at: int | None) -> None:
        super().__init__()
        self.folder = Path(folder).expanduser().absolute()
        self.resumed_at = resumed_at

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        """Note a fresh start. This is the only logger hook through which the Trainer can be seen."""
        assert isinstance(model, L.LightningModule)
        if self.resumed_at is None and model.trainer.state.fn == "fit" and model.trainer.ckpt_path is None:
            self.resumed_at = 0

    @abstractmethod
    def log_text(self, tag: str, text: str, step: int) -> None:
        """Record `text`, such as a sample answer, so that it is never read as markup."""
