"""Kahneman-Tversky optimisation, for single answers that are labelled good or bad."""

import math
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_llm.batch import CHOSEN, Batch, Step
from lit_llm.data.dataset import Split
from lit_llm.data.module import FeedbackData
from lit_llm.data.partners import Mismatched, WithPartners
from lit_llm.errors import require
from lit_llm.objectives import losses
from lit_llm.objectives.feedback_metrics import means_by_label, sums_by_label
from lit_llm.objectives.label_balance import warn_of_imbalance, warn_of_lone_rows, warn_of_one_held_out_label
from lit_llm.objectives.with_reference import ModuleWithReference
from lit_llm.training.loss_normalization import Sums


class KTOModule(ModuleWithReference):
    """Raises the reward of good answers above a baseline, and lowers that of bad ones below it."""

    objective = "KTO"
    data_class = FeedbackData
    default_lr = 1e-6

    def __init__(
        self,
        pretrained: str | Path | PreTrainedModel,
        *,
        beta: float = 0.1,
        loss: Literal["kto", "apo_zero"] = "kto",
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        reference: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Choose the loss. All other settings are those of every module.

        Args:
            pretrained: A hub name, a folder, or a model that is built already.
            beta: The higher, the closer the policy stays to the reference.
            loss: `kto`, whose baseline estimates the KL divergence from the reference, or `apo_zero`, whose is 0.
            desirable_weight: The weight of a good answer's loss.
            undesirable_weight: The weight of a bad answer's loss.
            reference: The reference model's hub name or folder. By default, the policy as it is at step 0.
        """
        super().__init__(pretrained, **kwargs)
        require(loss in ("kto", "apo_zero"), f'the loss "{loss}" is unknown; use kto or apo_zero')
        numbers = {"beta": beta, "desirable_weight": desirable_weight, "undesirable_weight": undesirable_weight}
        for name, value in numbers.items():
            require(0 < value < math.inf, f"{name} must be above 0, not {value}")
        self.beta = beta
        self.loss = loss
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight
        self.use_reference(reference)
        self.settings.data_checks.append(partial(warn_of_imbalance, desirable_weight, undesirable_weight))
        self.settings.data_checks.append(warn_of_one_held_out_label)
        if loss == "kto":
            self.settings.extra_forwards = 1
            self.settings.data_checks.append(warn_of_lone_rows)

    def measure(self, batch: Batch) -> Sums:
        per_token, correct = self.score(batch)
        log_probs = batch.by_side(per_token).sum(1)
        log_ratios = log_probs - self._reference_log_probs(batch)
        is_good = batch.has_side[:, CHOSEN]
        weights = torch.where(is_good, self.desirable_weight, self.undesirable_weight)
        of_rows = {
            "loss": weights * losses.kto(log_ratios, is_good, self._baseline, self.beta),
            **sums_by_label(is_good, log_ratios, log_probs, self.beta),
        }
        if self.loss == "kto":
            of_rows["kl"] = self._baseline.expand_as(log_ratios)
        return Sums({"token_accuracy": correct & (batch.sides == CHOSEN)}, of_rows).map(Tensor.sum)

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return means_by_label(means)

    def _reference_log_probs(self, batch: Batch) -> Tensor:
        """[rows] The reference knows a row's own answer on the side of its label, and its partner's on the other."""
        assert self.reference is not None
        both = self.reference.of(batch, self.split)
        return torch.where(batch.has_side & (not batch.is_dummy), both, 0).sum(1)

    # The baseline.

    def on_train_batch_start(self, step: Step, index: int) -> None:
        super().on_train_batch_start(step, index)
        self._baseline = self._baseline_of([self.data.plan.step(self.global_step)])

    def on_validation_epoch_start(self) -> None:
        """How a split is cut into steps depends on the devices, so all of it has one baseline."""
        self._baseline = self._baseline_of(self.data.evaluation_steps(self.split))

    on_test_epoch_start = on_validation_epoch_start

    def _baseline_of(self, steps: list[np.ndarray]) -> Tensor:
        """The mean log-ratio of these rows' prompts with their partners' answers, and at least 0."""
        assert self.reference is not None
        examples = self.reference.examples[self.split]
        if not isinstance(examples, WithPartners):
            return torch.zeros((), device=self.backend.device)

        def log_ratios(batch: Batch) -> Tensor:
            return batch.by_side(self.score(batch).log_probs).sum(1) - self._reference_log_probs(batch)

        total = self.sum_over((self.data.packed(Mismatched(examples), indices) for indices in steps), log_ratios)
        return (total / sum(map(len, steps))).clamp(min=0)

    def reference_examples(self, split: str) -> Split:
        examples = super().reference_examples(split)
        if self.loss == "apo_zero" or len(examples) < 2:
            return examples
        return WithPartners(examples, self.data.seed, self.data.prepared.encoder.max_length)

    @property
    def objective_settings(self) -> dict[str, Any]:
        return {
            "beta": self.beta,
            "loss": self.loss,
            "reference": self.settings.reference,
            "desirable_weight": self.desirable_weight,
            "undesirable_weight": self.undesirable_weight,
        }
