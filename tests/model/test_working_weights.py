import copy

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

from lit_llm import DPOModule, LoRA, PreferenceData, Rotation, SFTData, SFTModule
from lit_llm.model.working_weights import working_weights
from tests import plain, tiny
from tests.running import SGD, fit

aten = torch.ops.aten


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def calls_of_one_step(module):
    """In a step of four micro-batches."""
    mode = Calls()
    watch = LambdaCallback(
        on_train_batch_start=lambda *_: mode.__enter__(), on_train_batch_end=lambda *_: mode.__exit__(None, None, None)
    )
    data = SFTData("chats.jsonl", global_batch_size=4, micro_batch_tokens=1)
    fit(module, data, precision="bf16-mixed", max_steps=1, callbacks=[watch])
    return mode.calls


def bf16_copy(model):
    """With its buffers in fp32, as transformers loads it."""
    halved = copy.deepcopy(model)
    for weight in halved.parameters():
        weight.data = weight.data.bfloat16()
    return halved


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_a_masters_gradient_is_the_fp32_sum_of_a_bf16_models_gradients(family):
    model = tiny.model(family)
    halved = bf16_copy(model)
    expected = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for row in tiny.chats(6):
        halved.zero_grad()
        plain.score(halved, row["messages"])[0].backward()
        for name, weight in halved.named_parameters():
            expected[name] += weight.grad.float()

    with working_weights(model):
        for row in tiny.chats(6):
            plain.score(model, row["messages"])[0].backward()

    torch.testing.assert_close({name: one.grad for name, one in model.named_parameters()}, expected, rtol=0, atol=0)


def test_asking_for_the_gradient_of_an_input_leaves_the_masters_alone():
    model = tiny.model()
    embedded = torch.randn(1, 5, model.config.hidden_size).bfloat16().requires_grad_()

    with working_weights(model):
        (gradient,) = torch.autograd.grad(model(inputs_embeds=embedded).logits.sum(), embedded)

    assert gradient.any() and all(weight.grad is None for weight in model.parameters())


def test_a_layers_gradient_is_ready_for_ddp_before_the_layer_below_goes_backward():
    model = tiny.model()
    first, last = (model.model.layers[index].mlp for index in (0, -1))
    events = []
    last.up_proj.weight.register_post_accumulate_grad_hook(lambda _: events.append("ready"))
    first.register_full_backward_pre_hook(lambda *_: events.append("below"))

    with working_weights(model):
        plain.score(model, tiny.chats(1)[0]["messages"])[0].backward()

    assert events == ["ready", "below"]


@pytest.mark.gpu
def test_on_cuda_a_masters_gradient_is_summed_with_no_rounding_to_bf16():
    model = tiny.model(hidden_size=256, intermediate_size=128).cuda()
    linear = model.model.layers[0].mlp.up_proj
    inputs = torch.randn(3, 500, 256, device="cuda").bfloat16()
    upstream = torch.randn(3, 500, 128, device="cuda").bfloat16()

    with working_weights(model):
        for rows, d_output in zip(inputs, upstream, strict=True):
            linear(rows).backward(d_output)

    expected = upstream.flatten(0, 1).double().T @ inputs.flatten(0, 1).double()
    torch.testing.assert_close(linear.weight.grad.double(), expected, rtol=0, atol=1e-3)


def test_parameters_and_state_are_the_masters_throughout():
    model = tiny.model()

    with working_weights(model), working_weights(model):
        assert model.lm_head.weight.dtype == torch.bfloat16
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert {one.dtype for one in (*model.parameters(), *model.state_dict().values())} == {torch.float32}

    assert model.lm_head.weight is next(model.parameters())


def test_what_transformers_keeps_in_fp32_stays_so():
    model = tiny.model()
    assert model._keep_in_fp32_modules_strict == set()
    model._keep_in_fp32_modules_strict = {"input_layernorm"}

    with working_weights(model):
        assert model.model.layers[0].input_layernorm.weight.dtype == torch.float32
        assert model.model.norm.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("tuning", [None, LoRA(), Rotation(9000)], ids=["full", "lora", "rotation"])
def test_a_step_casts_each_fp32_weight_once(tuning, llama, rows):
    module = SFTModule(llama, tuning=tuning)

    calls = calls_of_one_step(module)

    masters = [weight.data_ptr() for weight in module.model.parameters() if weight.dtype == torch.float32]
    cast = [args[0].data_ptr() for operator, args in calls if operator in (aten._to_copy.default, aten.to.dtype)]
    assert sorted(one for one in cast if one in masters) == sorted(masters)


def test_experts_are_grouped_matmuls_in_bf16(rows):
    calls = calls_of_one_step(SFTModule(tiny.saved("model", "qwen3_moe")))

    dtypes = [(args[0].dtype, args[1].dtype) for operator, args in calls if operator is aten._grouped_mm.default]
    # Two matmuls in each of two layers: one forward and two backward, in each of four micro-batches.
    assert dtypes == [(torch.bfloat16, torch.bfloat16)] * (2 * 2 * 3 * 4)


@pytest.mark.parametrize("tuning", [None, Rotation(9000, 1), Rotation(9000, 1, quantize_inactive=True)])
def test_gradient_checkpointing_changes_no_weight(tuning, llama, rows):
    modules = [SFTModule(llama, tuning=tuning, gradient_checkpointing=setting, **SGD) for setting in (False, True)]

    for module in modules:
        fit(module, SFTData("chats.jsonl", global_batch_size=4, micro_batch_tokens=100), precision="bf16-mixed")

    kept, recomputed = (module.whole_policy().model.state_dict() for module in modules)
    torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)


def test_the_dpo_reference_rounds_as_the_policy_does(llama, pairs):
    curves = fit(DPOModule(llama), PreferenceData("pairs.jsonl", global_batch_size=4), precision="bf16-mixed")

    assert curves["train/reward_margin"][0] == pytest.approx(0, abs=1e-5)
