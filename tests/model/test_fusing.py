import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from lit_llm import SFTData, SFTModule, UserError
from lit_llm.model.fusing import fused, replacements
from lit_llm.model.self_check import choose_route
from tests import plain, tiny
from tests.running import CONFIGS, fit

needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs the liger extra")


def uneven(family="llama", **settings):
    """Norms start as ones, which would hide a weight that is applied in the wrong place."""
    model = tiny.model(family, **settings)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


def assert_own_loss_and_gradients(model, fusing):
    ids = torch.randint(256, (1, 9), generator=torch.Generator().manual_seed(0)).to(model.device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    expected = model(ids, labels=ids, use_cache=False).loss

    with fused(model, fusing):
        loss = model(ids, labels=ids, use_cache=False).loss
        gradients = torch.autograd.grad(loss, weights)

    torch.testing.assert_close((loss, gradients), (expected, torch.autograd.grad(expected, weights)))


@pytest.mark.parametrize("family", ["llama", "qwen3", "smollm3"])
@pytest.mark.parametrize("way", ["whole", "frozen norms", "checkpointed"])
def test_the_host_s_kernels_give_the_model_s_own_loss_and_gradients(family, way):
    model = uneven(family, **tiny.GROUPED).train()
    for name, weight in model.named_parameters():
        weight.requires_grad_(way != "frozen norms" or "norm" not in name)
    if way == "checkpointed":
        model.activation_checkpointing_enable({"use_reentrant": False})

    assert_own_loss_and_gradients(model, "host")
    assert not any("forward" in vars(part) for part in model.modules())


@pytest.mark.parametrize(
    ("family", "settings", "served"),
    [
        ("llama", {}, {"LlamaRMSNorm", "LlamaMLP"}),
        ("mistral", {}, {"MistralRMSNorm", "MistralMLP"}),
        ("llama", {"hidden_act": "gelu"}, {"LlamaRMSNorm"}),
        ("gemma2", {}, set()),  # its norm adds 1 to its weight
        ("gpt2", {}, set()),
    ],
)
def test_only_parts_with_llama_s_formulas_are_served(family, settings, served):
    assert {type(part).__name__ for part in replacements(tiny.model(family, **settings), "host")} == served


def test_an_mlp_that_a_hook_watches_keeps_its_outputs():
    model, kept = tiny.model(), []
    up = model.model.layers[0].mlp.up_proj
    up.register_forward_hook(lambda _, __, output: kept.append((output.detach(), output.detach().clone())))

    assert_own_loss_and_gradients(model, "host")

    assert all(output.equal(copy) for output, copy in kept)


def test_a_part_that_the_user_gave_another_forward_pass_keeps_it():
    model = tiny.model()
    model.model.layers[0].mlp.forward = torch.zeros_like

    with fused(model, "host"):
        assert model.model.layers[0].mlp.forward is torch.zeros_like
    assert model.model.layers[0].mlp.forward is torch.zeros_like


@pytest.mark.parametrize(
    ("kernels", "dtype", "fusing"),
    [("auto", torch.float32, "host"), ("auto", torch.bfloat16, None), ("plain", torch.float32, None)],
)
def test_the_host_s_kernels_are_taken_in_fp32_unless_plain_ones_are_asked_for(kernels, dtype, fusing):
    assert choose_route(tiny.model().to(dtype), 100, kernels=kernels).fusing == fusing


def test_kernels_that_fail_the_self_check_are_not_taken(monkeypatch):
    monkeypatch.setattr("lit_llm.model.fusing._host_norm", lambda self, x: x)

    assert choose_route(tiny.model(), 100).fusing is None


def test_liger_is_refused_where_it_cannot_serve(llama, rows):
    with pytest.raises(UserError, match="liger needs a CUDA device"):
        fit(SFTModule(llama, kernels="liger"), SFTData("chats.jsonl"))
    with pytest.raises(UserError, match="not both"):
        SFTModule(llama, kernels="liger", compile=True)
    with pytest.raises(UserError, match="no part like Llama's"):
        choose_route(tiny.model("gpt2"), 100, kernels="liger")


INTERPRETED = """
import numpy as np
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter
from tests.model.test_fusing import *

# The interpreter lacks CUDA's own library, and leaves a float argument as Python's where it should be a scalar.
rms_norm.rsqrt = lambda x: tl.rsqrt(x)
convert, scalar = interpreter._implicit_cvt, lambda x: interpreter.TensorHandle(np.float32([x]), tl.float32)
interpreter._implicit_cvt = lambda x: tl.tensor(scalar(x), tl.float32) if isinstance(x, float) else convert(x)

assert_own_loss_and_gradients(uneven(), "liger")
assert choose_route(uneven(), 100, kernels="liger").fusing == "liger"
"""


@pytest.mark.slow
@needs_liger
def test_liger_s_kernels_give_the_model_s_own_loss_and_gradients_in_triton_s_interpreter():
    environment = os.environ | {"PYTHONPATH": str(CONFIGS.parent), "TRITON_INTERPRET": "1"}

    done = subprocess.run([sys.executable, "-c", INTERPRETED], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@needs_liger
def test_liger_s_kernels_train_on_a_card(llama, rows):
    assert_own_loss_and_gradients(uneven().cuda(), "liger")
    data = SFTData("chats.jsonl", global_batch_size=4, shuffle=False)

    curves = fit(SFTModule(llama, kernels="liger"), data, accelerator="cuda", devices=1, precision="bf16-mixed")

    assert curves["train/loss"][0] == pytest.approx(plain.sft_loss(tiny.model(), rows[:4]).item(), rel=0.02)
