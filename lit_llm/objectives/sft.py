"""Supervised fine-tuning."""

from lit_llm.batch import Batch
from lit_llm.data.module import SFTData
from lit_llm.objectives.base import PostTrainingModule
from lit_llm.objectives.sums import Sums


class SFTModule(PostTrainingModule):
    """Supervised fine-tuning: the mean cross-entropy over a step's scored tokens."""

    data_class = SFTData
    default_lr = 2e-5

    def measure(self, batch: Batch) -> Sums:
        log_prob, correct = self.score(batch, summed=True)
        return Sums(over_tokens={"loss": -log_prob, "token_accuracy": correct.sum()})
