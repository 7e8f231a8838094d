"""Knowledge distillation from a frozen teacher."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.data.module import SFTData
from lit_llm.errors import require
from lit_llm.model.logits import summed_over_chunks
from lit_llm.objectives.divergences import BY_NAME, DistillLoss
from lit_llm.training.loss_normalization import Sums
from lit_llm.training.module import PostTrainingModule


class DistillModule(PostTrainingModule):
    """Distillation: the mean divergence from a teacher's distribution, over a step's target tokens."""

    objective = "distillation"
    data_class = SFTData
    default_lr = 2e-5

    def __init__(
        self,
        pretrained: str | Path | PreTrainedModel,
        *,
        teacher: str | Path,
        divergence: Literal["forward", "reverse", "jsd"] = "forward",
        temperature: float = 1.0,
        sft_weight: float = 0.0,
        top_k: int | None = None,
        teacher_quantize: Literal["int4", "int8"] | None = None,
        **kwargs: Any,
    ) -> None:
        """Choose the teacher and the loss. All other settings are those of every module.

        Args:
            pretrained: The student: a hub name, a folder, or a model that is built already.
            teacher: A hub name or a folder. It must have the student's tokenizer.
            divergence: `forward` is KL(teacher ‖ student), `reverse` is KL(student ‖ teacher), and `jsd` is the
                Jensen-Shannon divergence.
            temperature: Divides both models' logits. The divergence is multiplied by its square.
            sft_weight: The weight of the mean cross-entropy over the rows' own target tokens.
            top_k: Compare only the teacher's k likeliest tokens one by one, and all others as one. By default, all.
            teacher_quantize: Keep the teacher's layers in 4 bits (NF4) or in 8.
        """
        super().__init__(pretrained, **kwargs)
        require(divergence in BY_NAME, f"divergence is one of {', '.join(BY_NAME)}, not {divergence}")
        require(0 < temperature < math.inf, f"temperature must be above 0, not {temperature}")
        require(0 <= sft_weight < math.inf, f"sft_weight must be 0 or more, not {sft_weight}")
        require(top_k is None or top_k >= 1, f"top_k must be at least 1, or unset for all tokens, not {top_k}")
        self.teacher = self.frozen_model(teacher, "teacher", teacher_quantize, quantize_setting="teacher_quantize")
        self.teacher_quantize = teacher_quantize
        self.loss = DistillLoss(divergence, temperature, sft_weight, top_k)
        self.settings.logit_loss = self.loss

    def measure(self, batch: Batch) -> Sums:
        teacher = self.teacher.logits(batch)  # first, so that its temporaries do not add to the student's activations
        return Sums(over_tokens=summed_over_chunks(self.loss, batch.targets, self.logits(batch), teacher))

    @property
    def objective_settings(self) -> dict[str, Any]:
        return {"teacher": self.teacher.name, "teacher_quantize": self.teacher_quantize, **asdict(self.loss)}
