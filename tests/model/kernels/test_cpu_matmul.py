import copy

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from lit_llm import Full, LoRA
from lit_llm.forecast.synthetic import synthetic_batch
from lit_llm.model.kernels import cpu_matmul
from lit_llm.model.self_check import choose_forward
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "attention_bias": True, "initializer_range": 0.03}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: True)


@pytest.mark.parametrize(
    "tuning", [Full(), LoRA(r=64, peft_options={"init_lora_weights": False})], ids=["full", "lora"]
)
def test_onednn_gives_the_loss_and_gradients_of_plain_transformers_in_fp64(tuning):
    model = tuning.apply(tiny.model(**WIDE), [])
    exact = copy.deepcopy(model).double()
    ids = torch.randint(256, (401,), generator=torch.Generator().manual_seed(0))
    batch = synthetic_batch([400])
    batch.input_ids = ids[:-1]
    batch.targets = ids[1:]
    for module in exact.modules():
        if hasattr(module, "lora_A"):
            module.__class__ = type(module).__base__  # peft's own
    expected = exact(input_ids=ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None]).sum()
    expected.backward()
    forward = choose_forward(model, 400)

    with forward.patched(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        log_prob = forward.score(batch, summed=True).log_probs
        log_prob.backward()

    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profiler.events()) >= 2 * 7 * 2
    assert log_prob.item() == pytest.approx(expected.item(), rel=1e-6)
    for (name, weight), reference in zip(model.named_parameters(), exact.parameters(), strict=True):
        if weight.requires_grad:
            torch.testing.assert_close(weight.grad, reference.grad.float(), rtol=1e-4, atol=1e-4, msg=name)


def test_other_dtypes_and_autocast_are_left_to_torch():
    left = torch.ones(512, 256)
    right = torch.ones(256, 256)

    with torch.autocast("cpu", torch.bfloat16):
        assert cpu_matmul.matmul(left, right).dtype == torch.bfloat16
    assert cpu_matmul.suits_onednn(left, right)
    assert not cpu_matmul.suits_onednn(left.double(), right.double())
    assert not cpu_matmul.suits_onednn(left[:2], right)


def test_strided_factors_and_biases_give_the_same_product():
    left, right = torch.randn(2, 256, 512, generator=torch.Generator().manual_seed(0))
    bias = torch.arange(512.0)[::2]

    for factor in (right[:, :256], right[:, :256].contiguous()):
        found = cpu_matmul.matmul(left[:, ::2], factor, bias)
        torch.testing.assert_close(found, left[:, ::2] @ factor + bias, rtol=1e-4, atol=1e-4)
