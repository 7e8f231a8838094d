"""Direct preference optimisation, and its relatives."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_llm.batch import CHOSEN, REJECTED, Batch
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.data.loader import steps_until_repeats
from lit_llm.data.module import PreferenceData
from lit_llm.errors import require
from lit_llm.objectives.pair_loss import PairLoss
from lit_llm.objectives.reference import Reference
from lit_llm.options import expanded
from lit_llm.training.loss_normalization import Sums
from lit_llm.training.module import PostTrainingModule


class DPOModule(PostTrainingModule):
    """Preference training: the mean of a loss over a step's pairs."""

    objective = "DPO"
    data_class = PreferenceData
    default_lr = 1e-6
    uses_dropout = False

    def __init__(
        self,
        pretrained: str | Path | PreTrainedModel,
        *,
        beta: float = 0.1,
        loss: str | Callable[..., Tensor] = "sigmoid",
        label_smoothing: float = 0.0,
        target_margin: float = 0.0,
        dpo_weight: float = 1.0,
        sft_weight: float = 0.0,
        reference: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Choose the loss. All other settings are those of every module.

        Args:
            pretrained: A hub name, a folder, or a model that is built already.
            beta: The higher, the closer the policy stays to the reference.
            loss: `sigmoid`, `hinge`, `ipo`, `simpo`, or a function of `(margin, beta)` or its import path.
            label_smoothing: For `sigmoid`, the share of pairs that are taken to be labelled the wrong way round.
            target_margin: For `simpo`, the reward margin to aim for.
            dpo_weight: The weight of that loss.
            sft_weight: The weight of the mean cross-entropy over the chosen answers.
            reference: The reference model's hub name or folder. By default, the policy as it is at step 0.
        """
        super().__init__(pretrained, **kwargs)
        require(0 < beta < math.inf, f"beta must be above 0, not {beta}")
        require(0 <= label_smoothing < 0.5, f"label_smoothing is from 0 to below 0.5, not {label_smoothing}")
        require(min(dpo_weight, sft_weight) >= 0, "dpo_weight and sft_weight cannot be negative")
        require(dpo_weight or sft_weight, "dpo_weight and sft_weight are both 0, which leaves nothing to learn")
        self.loss = PairLoss(loss, beta, label_smoothing=label_smoothing, target_margin=target_margin)
        require(self.loss.uses_reference or reference is None, "simpo has no reference; leave `reference` unset")
        self.dpo_weight = dpo_weight
        self.sft_weight = sft_weight
        self.settings.has_reference = self.loss.uses_reference
        self.settings.reference = expanded(reference)
        self.reference = Reference(self.settings.reference) if self.loss.uses_reference else None

    def measure(self, batch: Batch) -> Sums:
        per_token, correct = self.score(batch)
        log_probs = batch.by_side(per_token)
        tokens = batch.by_side(torch.ones_like(per_token))
        if self.reference:
            reference = log_probs.detach() if batch.is_dummy else self.reference.of(batch, self.split)
            rewards = self.loss.beta * (log_probs - reference)
        else:
            reference = torch.zeros_like(log_probs)
            rewards = self.loss.beta * log_probs / tokens
        margins = rewards[:, CHOSEN] - rewards[:, REJECTED]
        of_pairs = {
            "loss": self.dpo_weight * self.loss(log_probs, reference, tokens),
            "reward_margin": margins,
            "reward_accuracy": margins > 0,
            "reward_chosen": rewards[:, CHOSEN],
            "reward_rejected": rewards[:, REJECTED],
            "log_prob_chosen": log_probs[:, CHOSEN],
            "log_prob_rejected": log_probs[:, REJECTED],
        }
        of_tokens = {
            "loss": -self.sft_weight * log_probs[:, CHOSEN],
            "token_accuracy": correct & (batch.sides == CHOSEN),
        }
        return Sums(of_tokens, of_pairs).map(Tensor.sum)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.reference:
            self.reference.forget_indices()

    def on_train_start(self) -> None:
        super().on_train_start()
        # The validation rows come now too, while the policy may still be its own reference.
        self._require_reference("train", "validation")

    def on_validation_start(self) -> None:
        self._require_reference("validation")

    def on_test_start(self) -> None:
        self._require_reference("test")

    def _require_reference(self, *splits: str) -> None:
        if self.reference:
            work = {split: self._steps_to_come(split) for split in splits if not self.reference.has(split)}
            self.reference.require(work, self.runner.placed, self.data, self.is_fitting)

    def _steps_to_come(self, split: str) -> list[np.ndarray]:
        """The reference takes training's own steps, so that the first margin is exactly 0 in any precision."""
        if split == "train":
            return steps_until_repeats(self.data.plan, self.global_step, self.total_steps)
        return self.data.evaluation_steps(split)

    @property
    def objective_settings(self) -> dict[str, Any]:
        return {
            "beta": self.loss.beta,
            "loss": self.loss.name,
            "reference": self.settings.reference,
            **self.loss.settings,
            "dpo_weight": self.dpo_weight,
            "sft_weight": self.sft_weight,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.reference:
            Checkpoint(checkpoint).write_reference(self.reference.state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.reference:
            self.reference.restore(Checkpoint(checkpoint).reference, self.policy)
