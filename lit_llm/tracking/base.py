"""What lit-llm's loggers share."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger


class RunLogger(Logger):
    """A logger that belongs to a run folder, and continues what that holds when the run is resumed."""

    takes_text = True  # other loggers have a `log_text` too, with other arguments

    def __init__(self, folder: str | Path, resumed_at: int | None) -> None:
        super().__init__()
        self.folder, self.resumed_at = Path(folder).expanduser().absolute(), resumed_at

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    # Lightning puts its default checkpoints under a logger's folder, name and version.

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Lightning calls this as a run starts, and it is all that a logger sees of the Trainer."""
        if self.resumed_at is None and model.trainer.state.fn == "fit" and model.trainer.ckpt_path is None:
            self.resumed_at = 0

    @abstractmethod
    def log_text(self, tag: str, text: str, step: int) -> None:
        """Record `text`, such as a sample answer, so that it is never read as markup."""
