"""When validation runs, and what it measures."""

import math
from dataclasses import dataclass
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping

from lit_llm.callbacks.answer_metrics import AnswerMetrics
from lit_llm.callbacks.module_view import view_of
from lit_llm.callbacks.samples import SampleAnswers
from lit_llm.checkpoint.format import PATIENCE_KEY
from lit_llm.compat.lightning import validation_is_due
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import require
from lit_llm.evaluation.metrics import ANSWER_METRICS, LOWER_IS_BETTER, metric_name
from lit_llm.evaluation.questions import warn_of_long_references
from lit_llm.trainer_settings import Monitor

_ALWAYS_LOGGED = ("loss", "token_accuracy", "reward_accuracy")  # the last for pairs and labelled rows only


@dataclass(frozen=True)
class ValidationOptions:
    """When to validate. With validation rows, the run's last step is always followed by one.

    Attributes:
        every_n_steps: Validate after every so many optimizer steps. By default, after each epoch.
        at_start: Validate before the first step too, for a figure to compare with.
        prompts: Prompts to answer at each validation, in the terminal and in TensorBoard.
        metrics: Those of `lit-llm evaluate`, such as `exact_match`, or a `module.function`. The rows are then answered.
        monitor: What the best checkpoint and `patience` follow. By default the first of `metrics`, or else `loss`.
        max_new_tokens: Where the answers for `prompts` and `metrics` are cut.
        patience: Stop early, after so many validations in a row that did not improve on the monitored metric.
        min_delta: By how much that metric must improve to count.
    """

    every_n_steps: int | None = None
    at_start: bool = False
    prompts: list[str] | None = None
    max_new_tokens: int = 128
    patience: int | None = None
    min_delta: float = 0.0
    metrics: list[str] | None = None
    monitor: str | None = None

    def __post_init__(self) -> None:
        require(self.every_n_steps is None or self.every_n_steps > 0, "validation.every_n_steps must be at least 1")
        require(self.max_new_tokens > 0, "validation.max_new_tokens must be at least 1")
        require(all(prompt.strip() for prompt in self.prompts or []), "validation.prompts has an empty prompt")
        require(self.patience is None or self.patience > 0, "validation.patience must be at least 1")
        require(0 <= self.min_delta < math.inf, f"validation.min_delta must be 0 or more, not {self.min_delta}")
        require(self.patience or not self.min_delta, "validation.min_delta needs validation.patience")
        require(not isinstance(self.metrics, str), "validation.metrics is a list, as in [exact_match]")
        for name in self.answer_metrics:
            advice = f"choose from {', '.join(ANSWER_METRICS)}, or give your own as module.function"
            advice = "for pairs, set monitor: reward_accuracy" if name == "preference_accuracy" else advice
            require(name in ANSWER_METRICS or "." in name, f'validation.metrics cannot have "{name}"; {advice}')
        known = [*_ALWAYS_LOGGED, *map(metric_name, self.answer_metrics)]
        remedy = f"choose from {', '.join(known)}, or add a metric of the answers to validation.metrics"
        require(self.monitored in known, f"validation.monitor cannot follow {self.monitor}; {remedy}")

    @property
    def answer_metrics(self) -> list[str]:
        return [name for name in self.metrics or [] if name not in _ALWAYS_LOGGED]

    @property
    def monitored(self) -> str:
        return metric_name((self.monitor or next(iter(self.metrics or []), "loss")).removeprefix("val/"))

    def require_rows(self, data: PostTrainingData, picks_best: bool = False) -> None:
        count = len(data.prepared.splits["validation"])
        is_timed = self.every_n_steps or self.at_start or self.patience
        is_wanted = is_timed or self.prompts or self.metrics or self.monitor or picks_best
        remedy = "set data.holdout or data.val_sources"
        require(count or not is_wanted, f"validation is configured, but there are no validation rows: {remedy}")
        needs_rewards = "reward_accuracy" in (self.monitored, *(self.metrics or []))
        has_rewards = data.row_kind != "supervised"
        require(has_rewards or not needs_rewards, "validation: reward_accuracy needs preference pairs or labelled rows")
        if self.monitored == "token_accuracy":
            good_rows, _ = data.prepared.splits["validation"].label_counts()
            require(good_rows, "validation.monitor is token_accuracy, which needs a validation row that is good")
        if self.answer_metrics:
            questions = AnswerMetrics(self.answer_metrics).questions(data, "validation")
            warn_of_long_references(questions, self.max_new_tokens, "validation.max_new_tokens")

    def answering(self) -> list[L.Callback]:
        callbacks: list[L.Callback] = []
        if self.prompts:
            callbacks.append(SampleAnswers(self.prompts, self.max_new_tokens))
        if self.answer_metrics:
            callbacks.append(AnswerMetrics(self.answer_metrics, self.max_new_tokens))
        return callbacks

    def stopping(self) -> list[L.Callback]:
        name = self.monitored
        answer_tokens = None if name in _ALWAYS_LOGGED else self.max_new_tokens
        monitor = Monitor(name, name in LOWER_IS_BETTER, answer_tokens)
        return [monitor, _Patience(monitor, self.patience, self.min_delta)] if self.patience else [monitor]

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
    def __init__(self, monitor: Monitor, patience: int, min_delta: float) -> None:
        mode = "min" if monitor.lower_is_better else "max"
        super().__init__(monitor.tag, min_delta, patience, mode=mode, check_on_train_epoch_end=False)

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
