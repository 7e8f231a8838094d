"""Direct preference optimisation, and its relatives."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_llm.batch import CHOSEN, REJECTED, Batch
from lit_llm.data.module import PreferenceData
from lit_llm.errors import require
from lit_llm.model.loading import ModelSource
from lit_llm.objectives.pair_loss import PairLoss
from lit_llm.objectives.reference import Reference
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
        self.dpo_weight, self.sft_weight = dpo_weight, sft_weight
        self.reference = Reference(reference) if self.loss.uses_reference else None

    def measure(self, batch: Batch) -> Sums:
        per_token, correct = self.score(batch)
        log_probs, tokens = batch.by_side(per_token), batch.by_side(torch.ones_like(per_token))
        if self.reference:
            reference = log_probs.detach() if batch.is_dummy else self.reference.of(batch, self.split)
            rewards = self.loss.beta * (log_probs - reference)
        else:
            reference, rewards = torch.zeros_like(log_probs), self.loss.beta * log_probs / tokens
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

    @property
    def needs_reference_pass(self) -> bool:
        return self.reference is not None

    @property
    def model_sources(self) -> list[ModelSource]:
        return [self.source, *([self.reference.source(self)] if self.reference and self.reference.name else [])]

    @property
    def needs_digest(self) -> bool:
        return self.reference is not None and self.reference.name is None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.reference:
            self.reference.check(self)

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
            self.reference.require(self, splits)

    @property
    def objective_settings(self) -> dict[str, Any]:
        weights = {"dpo_weight": self.dpo_weight, "sft_weight": self.sft_weight}
        reference = self.reference.name if self.reference else None
        return {"beta": self.loss.beta, "loss": self.loss.name, "reference": reference} | self.loss.settings | weights

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.reference:
            self.reference.save(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.reference:
            self.reference.load(checkpoint, self)
