"""Gives TensorBoard a run's settings, so that its HParams view can compare runs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning as L

from lit_llm.callbacks.history import result_settings
from lit_llm.callbacks.module_view import view_of
from lit_llm.checkpoint.format import as_plain_data
from lit_llm.secrets import scrub_config
from lit_llm.tracking.tensorboard import Board


class HParams(L.Callback):
    def __init__(self, board: Board) -> None:
        self.board = board
        self._is_logged = False

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        """A start that takes no step has no part in the model, and so changes nothing."""
        if self._is_logged or self.board not in trainer.loggers:
            return
        module = view_of(pl_module)
        tuning = module.settings.tuning.describe()
        settings = {
            "model": module.settings.source.name,
            "data": ", ".join(Path(part.name).name for part in module.data.prepared.splits["train"].parts),
            "tuning": {"name": tuning["class_path"], **tuning["init_args"]},
            "steps": module.total_steps,
            **result_settings(trainer, module),
        }
        self.board.log_settings(dict(_flattened(scrub_config(as_plain_data(settings)))), trainer.global_step + 1)
        self._is_logged = True


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, bool | float | str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value if isinstance(value, int | float) else str(value)
