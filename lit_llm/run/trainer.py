"""Makes the Trainer that a config asks for, with our defaults where it is silent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_llm.callbacks.progress import StepProgress
from lit_llm.cli.parsing import CommandLine
from lit_llm.strategies.names import named


def precision_for(given: Any, accelerator: str | None = None, has_stand_in: bool = False) -> str:
    """`given` is the config's `trainer` group. With `has_stand_in`, the run is planned for a GPU that is not here."""
    if given.precision is not None:
        short = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}
        return short.get(str(given.precision), given.precision)
    if has_stand_in:
        return "bf16-mixed"
    if (accelerator or given.accelerator) in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "32-true"


def max_epochs_for(given: Any) -> int | None:
    if given.max_epochs is None and given.max_steps == -1:
        return -1 if given.max_time else 1
    return given.max_epochs


class _Board(TensorBoardLogger):
    """Flushes at every step, so that a killed run keeps its curves. With `flush_secs=0`, a thread would spin."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        self.experiment.flush()


def tensorboard(folder: Path, **options: Any) -> TensorBoardLogger:
    return _Board(folder, name="", version="", default_hp_metric=False, **options)


def make_trainer(cli: CommandLine, callbacks: list[L.Callback], loggers: list[Logger], **settings: Any) -> L.Trainer:
    """The config's Trainer, with these `loggers` beside its own, and our progress bar unless it has one."""
    given = cli.config_init.trainer
    has_bar = any(isinstance(one, ProgressBar) for one in _listed(given.callbacks))
    if given.enable_progress_bar is not False and not has_bar:
        callbacks = [*callbacks[:1], StepProgress(), *callbacks[1:]]
    ours = {
        "logger": given.logger is not False and ([*loggers, *_listed(given.logger)] or False),
        "enable_model_summary": bool(given.enable_model_summary),
        "strategy": named(given.strategy),
        "precision": precision_for(given, settings.get("accelerator")),
        "plugins": [*_listed(given.plugins), *settings.pop("plugins", [])],
    }
    return cli.make_trainer(callbacks, **ours | settings)


def _listed(value: Any) -> list[Any]:
    return [] if value is None or value is True else list(value) if isinstance(value, list | tuple) else [value]
