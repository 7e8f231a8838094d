"""Distillation's loss on a chunk of logits, with its gradient by the student's.

The gradients are written out, since autograd would keep and move several more tensors of the chunk's size.
Each divergence takes the log-probs `student` and `teacher` [tokens, classes], and overwrites them. It gives its value
[tokens], and its gradient by the student's logits.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """KL(teacher ‖ student), whose gradient is the difference of the probabilities."""
    teacher_probs = teacher.exp()
    value = teacher.sub_(student).mul_(teacher_probs).sum(-1)
    return value, student.exp_().sub_(teacher_probs)


def reverse(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """KL(student ‖ teacher)."""
    log_ratio = torch.sub(student, teacher, out=teacher)
    probs = student.exp_()
    terms = log_ratio.mul_(probs)
    value = terms.sum(-1)
    return value, terms.addcmul_(probs, value[:, None], value=-1)


def jsd(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of both models' KL divergences from their mixture. What moves the mixture cancels in the gradient."""
    mixture = torch.logaddexp(student, teacher).sub_(math.log(2))
    of_teacher = (teacher - mixture).mul_(teacher.exp_()).sum(-1)
    of_student, gradient = reverse(student, mixture)
    return (of_student + of_teacher) / 2, gradient.div_(2)


BY_NAME = {"forward": forward, "reverse": reverse, "jsd": jsd}


@dataclass(frozen=True)
class DistillLoss:
    """A `ChunkLoss`. `DistillModule` explains the fields."""

    divergence: str
    temperature: float
    sft_weight: float
    top_k: int | None

    def __call__(
        self, targets: Tensor, student: Tensor, teacher: Tensor, *, with_gradient: bool
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """`student` and `teacher` are logits [tokens, vocabulary]. The wider head's further columns are padding."""
        shared = min(student.shape[1], teacher.shape[1])
        student_choice = student.argmax(-1)
        teacher_choice = teacher[:, :shared].argmax(-1)
        log_probs = student.log_softmax(-1)
        cross_entropy = -log_probs.gather(1, targets[:, None])[:, 0]
        # The divergence overwrites the log-probs that it takes, and the cross-entropy's gradient would need them again.
        can_reuse = self.temperature == 1 and shared == student.shape[1] and not self.sft_weight
        of_student = log_probs if can_reuse else self._log_probs(student[:, :shared])
        divergence, gradient = self._divergence(of_student, self._log_probs(teacher[:, :shared]))
        values = {
            "loss": self.temperature**2 * divergence + self.sft_weight * cross_entropy,
            "divergence": divergence,
            "cross_entropy": cross_entropy,
            "token_accuracy": student_choice == targets,
            "teacher_accuracy": teacher_choice == targets,
            "teacher_agreement": student_choice == teacher_choice,
        }
        if not with_gradient:
            return values, None

        if self.temperature != 1:
            gradient.mul_(self.temperature)  # T² from the loss, and 1/T from the logits
        if shared < student.shape[1]:
            gradient = F.pad(gradient, (0, student.shape[1] - shared))
        if self.sft_weight:
            gradient.add_(log_probs.exp_(), alpha=self.sft_weight)
            gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -self.sft_weight))
        return values, gradient

    def _log_probs(self, logits: Tensor) -> Tensor:
        """At the temperature. It overwrites `logits`."""
        return (logits if self.temperature == 1 else logits.div_(self.temperature)).log_softmax(-1)

    def _divergence(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Takes log-probs, and overwrites them. The gradient is by the student's logits over the temperature."""
        between = BY_NAME[self.divergence]
        if self.top_k is None or self.top_k >= teacher.shape[1]:
            return between(student, teacher)

        top = teacher.topk(self.top_k, sorted=False).indices
        student_classes = _top_and_rest(student, top)
        value, by_class = between(student_classes.clone(), _top_and_rest(teacher, top))
        # The last class's gradient is shared out among its tokens, by their probabilities within it.
        gradient = student.sub_(student_classes[:, -1:]).exp_().mul_(by_class[:, -1:])
        return value, gradient.scatter_(1, top, by_class[:, :-1])


def _top_and_rest(log_probs: Tensor, top: Tensor) -> Tensor:
    """[tokens, k + 1]: the log-probs of the ids `top`, and that of all others. It masks `top` in `log_probs`."""
    of_top = log_probs.gather(1, top)
    of_rest = log_probs.scatter_(1, top, -math.inf).logsumexp(-1, keepdim=True)
    return torch.cat([of_top, of_rest], dim=1)
