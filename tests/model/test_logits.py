import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_llm.model.logits import LazyLogits, summed_over_chunks
from lit_llm.model.scoring import LogitMap
from lit_llm.objectives.divergences import DistillLoss
from tests import plain


class Wrapped(nn.Sequential):
    """Stands for a head with an adapter."""


def random_logits(draw, targets, chunk_logits):
    vocabulary = draw.choice([11, 11, 16])
    width = draw.randint(2, 6)
    head = nn.Linear(width, vocabulary, bias=draw.random() < 0.5)
    logit_map = LogitMap(vocabulary, draw.choice([1.0, 0.3, 4.0]), draw.choice([None, 1.5]), chunk_logits)
    return LazyLogits(3 * torch.randn(targets, width, requires_grad=True), head, logit_map)


def whole(lazy):
    logits = lazy.head(lazy.hidden) * lazy.logit_map.scale
    cap = lazy.logit_map.cap
    return cap * torch.tanh(logits / cap) if cap else logits


@pytest.mark.parametrize("seed", range(60))
def test_sums_and_gradients_over_chunks_are_autograd_s_on_whole_logits(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    targets = torch.randint(11, (draw.randint(1, 20),))
    chunk_logits = draw.choice([1, 100, 10_000])
    student, teacher = (random_logits(draw, len(targets), chunk_logits) for _ in range(2))
    student.head.requires_grad_(draw.random() < 0.7)
    if draw.random() < 0.3:
        student = LazyLogits(student.hidden, Wrapped(student.head), student.logit_map)
    loss = DistillLoss(
        divergence=draw.choice(["forward", "reverse", "jsd"]),
        temperature=draw.choice([1.0, 0.5, 3.0]),
        sft_weight=draw.choice([0.0, 0.7]),
        top_k=draw.choice([None, None, 1, 4, 10, 11, 99]),
    )
    divergence = plain.divergences(whole(student), whole(teacher), loss.divergence, loss.temperature, loss.top_k).sum()
    cross_entropy = F.cross_entropy(whole(student), targets, reduction="sum")
    expected = loss.temperature**2 * divergence + loss.sft_weight * cross_entropy
    trained = [student.hidden, *(weight for weight in student.head.parameters() if weight.requires_grad)]

    frozen = LazyLogits(teacher.hidden.detach(), teacher.head.requires_grad_(False), teacher.logit_map)
    sums = summed_over_chunks(loss, targets, student, frozen)

    found = [sums[name].item() for name in ("loss", "divergence", "cross_entropy")]
    assert found == pytest.approx([expected.item(), divergence.item(), cross_entropy.item()], rel=1e-5, abs=1e-5)
    gradients = (torch.autograd.grad(0.3 * value, trained) for value in (sums["loss"], expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("divergence", ["forward", "reverse", "jsd"])
@pytest.mark.parametrize("top_k", [None, 1])
def test_probabilities_that_round_to_0_leave_all_finite(divergence, top_k):
    student = torch.tensor([[500.0, 0, -500], [-500, 500, 0]])
    teacher = torch.tensor([[-500.0, 0, 500], [-500, 500, 0]])

    values, gradient = DistillLoss(divergence, 1, 1, top_k)(torch.tensor([2, 1]), student, teacher, with_gradient=True)

    assert values["loss"].isfinite().all() and gradient.isfinite().all()
    assert values["divergence"][0] > 0.69 and values["divergence"][1] == pytest.approx(0, abs=1e-6)
