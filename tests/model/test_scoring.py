import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lit_llm.model.scoring import CHUNK_LOGITS, LogitMap, from_hidden

TOKENS = 45
WIDTH = 6
VOCABULARY = 50
CHUNK = 7


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", CHUNK * VOCABULARY)
    torch.manual_seed(0)


def make_head(kind):
    linear = nn.Linear(WIDTH, VOCABULARY, bias=kind != "no bias").requires_grad_(kind != "frozen")
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), linear) if kind == "adapted" else linear


def make_inputs(size=1.0):
    return (size * torch.randn(TOKENS, WIDTH)).requires_grad_(), torch.randint(VOCABULARY, (TOKENS,))


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("kind", ["trained", "no bias", "frozen", "adapted"])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.3, None), (1.0, 0.8), (2.5, 1.5)])
def test_log_probs_and_gradients_equal_those_of_full_logits(scale, cap, kind, summed):
    head = make_head(kind)
    hidden, targets = make_inputs()
    logits = scale * head(hidden) if cap is None else cap * torch.tanh(scale * head(hidden) / cap)
    targets[::3] = logits.argmax(-1)[::3]
    expected = -F.cross_entropy(logits, targets, reduction="sum" if summed else "none")

    log_probs, correct = from_hidden(hidden, targets, head, LogitMap(VOCABULARY, scale, cap), summed)

    torch.testing.assert_close(log_probs, expected)
    assert correct.equal(logits.argmax(-1) == targets)
    leaves = [hidden, *(one for one in head.parameters() if one.requires_grad)]
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, leaves, upstream) for one in (log_probs, expected)))


def test_a_head_learns_under_a_frozen_body():
    head = make_head("trained")
    hidden, targets = make_inputs()
    (expected,) = torch.autograd.grad(-F.cross_entropy(head(hidden), targets, reduction="sum"), head.weight)

    from_hidden(hidden.detach(), targets, head, LogitMap(VOCABULARY), summed=True).log_probs.backward()

    torch.testing.assert_close(head.weight.grad, expected)


def test_huge_logits_do_not_overflow():
    head = make_head("frozen")
    hidden, targets = make_inputs(size=1e4)

    log_probs, _ = from_hidden(hidden, targets, head, LogitMap(VOCABULARY), summed=False)

    torch.testing.assert_close(log_probs, -F.cross_entropy(head(hidden), targets, reduction="none"), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["trained", "adapted"])
def test_under_autocast_the_matmul_is_rounded_and_the_softmax_is_not(kind):
    head = make_head(kind)
    hidden, targets = make_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        expected = -F.cross_entropy(head(hidden).float(), targets, reduction="sum")
        log_prob, _ = from_hidden(hidden, targets, head, LogitMap(VOCABULARY), summed=True)

    torch.testing.assert_close(log_prob, expected)
    for ours, theirs in zip(
        *(torch.autograd.grad(one, [hidden, *head.parameters()]) for one in (log_prob, expected)), strict=True
    ):
        assert (ours - theirs).norm() < 2 * torch.finfo(torch.bfloat16).eps * theirs.norm()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("kind", ["trained", "frozen", "adapted"])
def test_no_more_than_a_chunk_of_logits_is_made_and_none_is_kept(kind, summed):
    head = make_head(kind)
    hidden, targets = make_inputs()
    kept = []

    def keep(tensor):
        kept.append(tensor.shape[-1:])
        return tensor

    with LargestTensor() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        from_hidden(hidden, targets, head, LogitMap(VOCABULARY, cap=2.0), summed).log_probs.sum().backward()

    assert largest.size == CHUNK * VOCABULARY
    assert (VOCABULARY,) not in kept
