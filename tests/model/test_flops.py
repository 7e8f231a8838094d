import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lit_llm import LoRA
from lit_llm.batch import Example, Tokens
from lit_llm.data.packing import Packer
from lit_llm.model.flops import training_flops
from tests import tiny

PROMPT = list(range(20))


def packed(*sequences, is_dummy=False):
    """Sequences whose last five tokens are targets."""
    tokens = [Tokens(np.array(ids, np.int32), np.arange(len(ids)) >= len(ids) - 5) for ids in sequences]
    return Packer().pack([Example((one,)) for one in tokens], is_dummy)


def counted(model, batch):
    """torch's count for plain transformers, less the (query, key) pairs that the model's masks hide."""
    if hasattr(model.config, "num_experts_per_tok"):
        model.set_experts_implementation("eager")
    model.set_attn_implementation("eager")
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        output = model(batch.input_ids[None], logits_to_keep=5, output_attentions=True, use_cache=False)
        output.logits.sum().backward()
    hidden = sum(int((weights == 0).sum()) * (3 if weights.requires_grad else 1) for weights in output.attentions)
    return counter.get_total_flops() - hidden * 4 * 8  # two matmuls of heads 8 wide


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mistral", "gemma2", "qwen3_moe", "gpt_oss"])
def test_full_training_counts_as_torch_does(family):
    model = tiny.model(family)
    batch = packed(range(31))

    # The rest is the outer product that makes the rotary angles.
    assert training_flops(model, [batch]) == pytest.approx(counted(model, batch), abs=30 * 8 * 2)


@pytest.mark.parametrize("settings", [{}, {"target_modules": ["down_proj"], "modules_to_save": ["lm_head"]}])
def test_lora_needs_no_gradient_for_frozen_weights(settings):
    model = LoRA(r=4, **settings).apply(tiny.model(tie_word_embeddings=False, num_hidden_layers=4), [])
    batch = packed(range(31))

    # The first layer's keys and values are counted as if they followed its queries.
    assert training_flops(model, [batch]) == pytest.approx(counted(model, batch), rel=0.02)


def test_the_count_follows_the_weights_that_train_now():
    model = tiny.model(num_hidden_layers=3, tie_word_embeddings=False)
    batch = packed(range(31))

    # Within the first layer that trains, gradients are taken to flow in the order of its modules.
    for part in ("model.layers.1.mlp.down_proj", "model.layers.2.self_attn.v_proj", "lm_head", "model.embed_tokens"):
        model.requires_grad_(False).get_submodule(part).requires_grad_(True)
        assert training_flops(model, [batch]) == pytest.approx(counted(model, batch), rel=0.03), part


def test_a_projector_that_trains_alone_needs_the_backward_pass_of_every_layer():
    model = tiny.model().requires_grad_(False)
    batch = packed(range(31))
    model.enable_input_require_grads()
    expected = counted(model, batch)
    model.mm_projector = torch.nn.Linear(8, 32)

    assert training_flops(model, [batch]) == pytest.approx(expected, abs=30 * 8 * 2)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_shared_prefix_counts_once_and_a_filler_not_at_all(family):
    model = tiny.model(family)
    first = [*PROMPT, *range(30, 40)]
    second = [*PROMPT, *range(50, 65)]
    head = 3 * 2 * 5 * 32 * 264
    prefix = counted(model, packed([*PROMPT, 0])) - head
    expected = counted(model, packed(first)) + counted(model, packed(second)) - prefix

    flops = training_flops(model, [packed(first, second), packed(first, is_dummy=True)])

    assert flops == pytest.approx(expected, abs=40 * 8 * 2)


def test_recomputation_placeholders_and_packed_weights_change_nothing_and_no_value_is_read():
    model = tiny.model()
    batch = packed(range(31))
    mlp = model.model.layers[1].mlp.requires_grad_(False)
    expected = counted(model, batch)
    model.activation_checkpointing_enable()
    mlp.up_proj.weight.quant_state = type("State", (), {"shape": mlp.up_proj.weight.shape})
    mlp.up_proj.weight.data = torch.empty(48 * 16, 1, dtype=torch.uint8)
    mlp.down_proj.weight = None
    for weight in model.model.layers[0].parameters():
        weight.ds_shape = weight.shape
        weight.data = torch.empty(0)

    flops = training_flops(model, [batch.map(lambda tensor: tensor.to("meta"))])

    assert flops == pytest.approx(expected, abs=30 * 8 * 2)


@pytest.mark.slow
def test_bitsandbytes_weights_count_unpacked():
    from bitsandbytes.nn import Params4bit

    model = tiny.model()
    batch = packed(range(31))
    layer = model.model.layers[1].mlp.up_proj.requires_grad_(False)
    expected = counted(model, batch)
    layer.weight = Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4").to("cpu")

    assert layer.weight.dtype == torch.uint8
    assert training_flops(model, [batch]) == pytest.approx(expected, abs=30 * 8 * 2)
