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
from lit_llm.objectives.pair_loss import PairLoss
from lit_llm.objectives.with_reference import ModuleWithReference
from lit_llm.training.loss_normalization import Sums


class DPOModule(ModuleWithReference):
    """Preference training: the mean of a loss over a step's pairs."""

    objective = "DPO"
    data_class = PreferenceData
    default_lr = 1e-6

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
            beta: The higher, the closer the policy stays to the reference. For `orpo`, the weight of the odds ratio.
            loss: `sigmoid`, `hinge`, `ipo`, `simpo`, `orpo`, or a function of `(margin, beta)` or its import path.
            label_smoothing: For `sigmoid`, the share of pairs that are taken to be labelled the wrong way round.
            target_margin: For `simpo`, the reward margin to aim for.
            dpo_weight: The weight of that loss.
            sft_weight: The weight of the mean cross-entropy over the chosen answers, beyond what `orpo` has itself.
            reference: The reference model's hub name or folder. By default, the policy as it is at step 0.
        """
        super().__init__(pretrained, **kwargs)
        require(0 < beta < math.inf, f"beta must be above 0, not {beta}")
        require(0 <= label_smoothing < 0.5, f"label_smoothing is from 0 to below 0.5, not {label_smoothing}")
        require(min(dpo_weight, sft_weight) >= 0, "dpo_weight and sft_weight cannot be negative")
        require(dpo_weight or sft_weight, "dpo_weight and sft_weight are both 0, which leaves nothing to learn")
        self.loss = PairLoss(loss, beta, label_smoothing=label_smoothing, target_margin=target_margin)
        self.dpo_weight = dpo_weight
        self.sft_weight = sft_weight
        self.settings.objective = self.loss.method or self.objective
        if self.loss.uses_reference:
            self.use_reference(reference)
        else:
            require(reference is None, f"{self.loss.name} has no reference; leave `reference` unset")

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
        cross_entropy = -log_probs[:, CHOSEN]
        sft_weight = self.sft_weight + self.dpo_weight * self.loss.own_sft_weight
        of_tokens = {"loss": sft_weight * cross_entropy, "token_accuracy": correct & (batch.sides == CHOSEN)}
        if sft_weight:
            of_tokens["sft_loss"] = cross_entropy
        return Sums(of_tokens, of_pairs).map(Tensor.sum)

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
