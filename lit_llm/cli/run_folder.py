"""The folder of a run."""

import datetime
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from lit_llm.callbacks.checkpoints import LAST


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls) -> Self:
        """A name under `runs/` that is not taken. The folder is made when there is something to put in it."""
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        paths = (Path("runs", stamp + (f"-{number}" if number > 1 else "")) for number in count(1))
        return cls(next(path for path in paths if not path.exists()))

    @classmethod
    def around(cls, checkpoint: Path) -> Self:
        """The folder whose `checkpoints/` would hold `checkpoint`."""
        return cls(checkpoint.parent.parent if len(checkpoint.parts) > 1 else Path(".."))

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def last(self) -> Path:
        return self.checkpoints / LAST

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def dropped_rows(self) -> Path:
        return self.path / "dropped_rows.jsonl"

    def contents(self) -> list[Path]:
        """What a run has left here, or would overwrite."""
        return [path for path in (self.config, self.checkpoints, self.model, self.adapter) if path.exists()]
