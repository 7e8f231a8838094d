import gc
import weakref

import pytest
import torch
from transformers.models.llama import modeling_llama

from lit_llm.model.kernels import fusing
from lit_llm.model.kernels.fusing import FusingChoice, choose, fused, replacements
from lit_llm.model.kernels.matching import with_rope
from lit_llm.model.self_check import choose_forward
from tests import tiny
from tests.model.kernels.fused_models import assert_own_loss_and_gradients, uneven


@pytest.mark.parametrize("family", ["llama", "qwen3", "smollm3", "olmo2"])
@pytest.mark.parametrize("way", ["full", "lora", "checkpointed"])
def test_the_cpu_s_kernels_give_the_model_s_own_loss_and_gradients(family, way):
    model = uneven(family, way)

    assert_own_loss_and_gradients(model, "cpu")
    assert not any("forward" in vars(part) for part in model.modules())


@pytest.mark.parametrize(
    ("family", "settings", "found"),
    [
        ("llama", {}, {"LlamaRMSNorm", "LlamaMLP", "LlamaAttention"}),
        ("mistral", {}, {"MistralRMSNorm", "MistralMLP", "MistralAttention"}),
        ("qwen2", tiny.GROUPED, {"Qwen2RMSNorm", "Qwen2MLP", "Qwen2Attention"}),
        ("gemma2", {}, {"Gemma2RMSNorm", "Gemma2MLP", "Gemma2Attention"}),
        ("llama", {"hidden_act": "gelu"}, {"LlamaRMSNorm", "LlamaAttention"}),
        ("cohere", {}, {"CohereMLP"}),  # its rotary function has Llama's name, and pairs other dimensions
        ("gpt2", {}, set()),
    ],
)
def test_parts_are_recognised_by_their_formulas(family, settings, found):
    assert {type(part).__name__ for part in replacements(tiny.model(family, **settings), "liger-traced")} == found


def test_a_lent_attention_keeps_its_decorators_and_leaves_transformers_alone():
    attention = tiny.model().model.layers[0].self_attn
    own_rope = modeling_llama.apply_rotary_pos_emb
    hidden = torch.randn(1, 5, 32)
    no_turn = (torch.ones(1, 5, 8), torch.zeros(1, 5, 8))

    forward = with_rope(type(attention).forward, lambda q, k, cos, sin: (q, k))

    torch.testing.assert_close(forward(attention, hidden, (None, None))[0], attention(hidden, no_turn)[0])
    assert forward.__code__ is type(attention).forward.__code__
    assert modeling_llama.apply_rotary_pos_emb is own_rope


def test_parts_are_looked_up_once_and_not_kept_alive(monkeypatch):
    model = tiny.model()
    assert model.model.layers[1].mlp in replacements(model, "cpu")
    dropped = weakref.ref(model.model.layers[1].mlp)
    monkeypatch.delattr(fusing, "_find")

    del model.model.layers[1]
    gc.collect()

    assert model.model.layers[0].mlp in replacements(model, "cpu")
    assert dropped() is None


def test_an_mlp_that_a_hook_watches_keeps_its_outputs():
    model = tiny.model()
    kept = []
    assert_own_loss_and_gradients(model, "cpu")
    up = model.model.layers[0].mlp.up_proj
    up.register_forward_hook(lambda _, __, output: kept.append((output.detach(), output.detach().clone())))

    assert_own_loss_and_gradients(model, "cpu")

    assert all(output.equal(copy) for output, copy in kept)


def test_a_part_that_the_user_gave_another_forward_pass_keeps_it():
    model = tiny.model()
    model.model.layers[0].mlp.forward = torch.zeros_like

    with fused(model, "cpu"):
        assert model.model.layers[0].mlp.forward is torch.zeros_like
    assert model.model.layers[0].mlp.forward is torch.zeros_like


@pytest.mark.parametrize(
    ("kernels", "device_type", "in_half", "chosen"),
    [
        ("auto", "cpu", False, "cpu"),
        ("auto", "cpu", True, None),
        ("plain", "cpu", False, None),
        ("plain", "cuda", True, None),
    ],
)
def test_the_cpu_s_kernels_are_taken_in_fp32_unless_plain_ones_are_asked_for(kernels, device_type, in_half, chosen):
    assert choose(tiny.model(), kernels, device_type, in_half) == FusingChoice(chosen)


def test_kernels_that_fail_the_self_check_are_not_taken(monkeypatch):
    assert choose_forward(tiny.model(), 100).fusing == "cpu"
    monkeypatch.setattr("lit_llm.model.kernels.fusing._cpu_norm", lambda self, x: x)

    assert choose_forward(tiny.model(), 100).fusing is None
