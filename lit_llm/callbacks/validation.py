"""When validation runs."""

import math
from dataclasses import dataclass
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping

from lit_llm.callbacks.module_view import view_of
from lit_llm.callbacks.samples import SampleAnswers
from lit_llm.checkpoint.format import PATIENCE_KEY
from lit_llm.compat.lightning import validation_is_due
from lit_llm.errors import require


@dataclass(frozen=True)
class ValidationOptions:
    """When to validate. With validation rows, the run's last step is always followed by one.

    Attributes:
        every_n_steps: Validate after every so many optimizer steps. By default, after each epoch.
        at_start: Validate before the first step too, for a figure to compare with.
        prompts: Prompts to answer at each validation, in the terminal and in TensorBoard.
        max_new_tokens: Where those answers are cut.
        patience: Stop early, after so many validations in a row that did not lower the loss.
        min_delta: By how much the loss must fall to count.
    """

    every_n_steps: int | None = None
    at_start: bool = False
    prompts: list[str] | None = None
    max_new_tokens: int = 128
    patience: int | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        require(self.every_n_steps is None or self.every_n_steps > 0, "validation.every_n_steps must be at least 1")
        require(self.max_new_tokens > 0, "validation.max_new_tokens must be at least 1")
        require(all(prompt.strip() for prompt in self.prompts or []), "validation.prompts has an empty prompt")
        require(self.patience is None or self.patience > 0, "validation.patience must be at least 1")
        require(0 <= self.min_delta < math.inf, f"validation.min_delta must be 0 or more, not {self.min_delta}")
        require(self.patience or not self.min_delta, "validation.min_delta needs validation.patience")

    def require_rows(self, count: int, picks_best: bool = False) -> None:
        is_wanted = self.every_n_steps or self.at_start or self.prompts or self.patience or picks_best
        remedy = "set data.holdout or data.val_sources"
        require(count or not is_wanted, f"validation is configured, but there are no validation rows: {remedy}")

    def answering(self) -> list[L.Callback]:
        return [SampleAnswers(self.prompts, self.max_new_tokens)] if self.prompts else []

    def stopping(self) -> list[L.Callback]:
        return [_Patience(self.patience, self.min_delta)] if self.patience else []

    def trainer_settings(self, resuming: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"num_sanity_val_steps": -1} if self.at_start and not resuming else {}
        if self.every_n_steps:
            settings |= {"val_check_interval": self.every_n_steps, "check_val_every_n_epoch": None}
        return settings


class ValidationAtEnds(L.Callback):
    """Has Lightning validate after the last step, and log a whole validation before the first."""

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.global_step >= view_of(pl_module).total_steps:
            trainer.should_stop = True  # which Lightning answers by logging and validating, whatever the intervals
            trainer.fit_loop.min_epochs = 0  # Lightning counts an epoch only after its last validation
            trainer.check_val_every_n_epoch = None

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps == float("inf"):
            for logger in trainer.loggers:
                logger.log_metrics(results(trainer, "val"), step=trainer.global_step)


class ResumedPatience(L.Callback):
    """A run that has stopped early stays so when it is resumed, unless it is given more patience."""

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._configured = [(stopping, stopping.patience) for stopping in trainer.early_stopping_callbacks]

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        for stopping, patience in self._configured:
            stopping.patience = patience  # Lightning has restored the checkpoint's
            trainer.should_stop |= stopping.wait_count >= max(patience, 1)


class _Patience(EarlyStopping):
    def __init__(self, patience: int, min_delta: float) -> None:
        super().__init__("val/loss", min_delta, patience, check_on_train_epoch_end=False)

    @property
    def state_key(self) -> str:
        return PATIENCE_KEY

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        # Once patience has run out, the count stands, although `min_steps` may keep the run going.
        if self.wait_count < self.patience and not is_unscheduled(trainer):
            super().on_validation_end(trainer, pl_module)


def is_unscheduled(trainer: L.Trainer) -> bool:
    """Whether this validation runs only because the run is being cut short, as by `max_time`."""
    if not trainer.should_stop or not trainer.global_step < view_of(trainer.lightning_module).total_steps < math.inf:
        return False
    trainer.should_stop = False
    is_due = validation_is_due(trainer)
    trainer.should_stop = True
    return not is_due


def results(trainer: L.Trainer, prefix: str) -> dict[str, float]:
    """The latest figures of one kind, such as `val`."""
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith(f"{prefix}/")}
