"""When validation runs."""

from dataclasses import dataclass
from typing import Any

import lightning as L

from lit_llm.errors import require


@dataclass(frozen=True)
class ValidationOptions:
    """When to validate. With validation rows, the run's last step is always followed by one.

    Attributes:
        every_n_steps: Validate after every so many optimizer steps. By default, after each epoch.
        at_start: Validate before the first step too, for a figure to compare with.
    """

    every_n_steps: int | None = None
    at_start: bool = False

    def __post_init__(self) -> None:
        require(self.every_n_steps is None or self.every_n_steps > 0, "validation.every_n_steps must be at least 1")

    def trainer_settings(self, resuming: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"num_sanity_val_steps": -1} if self.at_start and not resuming else {}
        if self.every_n_steps:
            settings |= {"val_check_interval": self.every_n_steps, "check_val_every_n_epoch": None}
        return settings


class ValidationAtEnds(L.Callback):
    """Has Lightning validate after the last step, and log a whole validation before the first."""

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        if trainer.global_step >= pl_module.total_steps:
            trainer.should_stop = True  # which Lightning answers by logging and validating, whatever the intervals

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_steps == float("inf"):
            for logger in trainer.loggers:
                logger.log_metrics(results(trainer, "val"), step=trainer.global_step)


def results(trainer: L.Trainer, prefix: str) -> dict[str, float]:
    """The latest figures of one kind, such as `val`."""
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith(f"{prefix}/")}
