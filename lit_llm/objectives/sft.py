"""Supervised fine-tuning."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.data.module import SFTData
from lit_llm.training.loss_normalization import Sums
from lit_llm.training.module import PostTrainingModule
from lit_llm.tuning import Rotation, Tuning


class SFTModule(PostTrainingModule):
    """Supervised fine-tuning: the mean cross-entropy over a step's target tokens."""

    objective = "SFT"
    data_class = SFTData
    default_lr = 2e-5
    sums_log_probs = True

    def measure(self, batch: Batch) -> Sums:
        log_prob, correct = self.score(batch, summed=True)
        return Sums(over_tokens={"loss": -log_prob, "token_accuracy": correct.sum()})


class RotationModule(SFTModule):
    """Supervised fine-tuning of all weights by partial rotation."""

    def __init__(self, pretrained: str | Path | PreTrainedModel, *, tuning: Tuning = Rotation(), **kwargs: Any) -> None:  # noqa: B008
        """As `SFTModule`, with `Rotation` as the default tuning.

        Args:
            pretrained: A hub name, a folder, or a model that is built already.
            tuning: The rotation's settings.
        """
        super().__init__(pretrained, tuning=tuning or Rotation(), **kwargs)
