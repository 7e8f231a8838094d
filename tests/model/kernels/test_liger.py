import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from lit_llm import SFTData, SFTModule, UserError
from lit_llm.model.kernels.fusing import FusingChoice, choose, fused
from tests import plain, tiny
from tests.model.kernels.fused_models import SETTINGS, assert_own_loss_and_gradients, loss_and_gradients, uneven
from tests.model.kernels.log_prob_kernel import MAPS, assert_scores_as_log_softmax
from tests.running import fit

needs_liger = pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is installed only on Linux")


@needs_liger
@pytest.mark.parametrize(
    ("family", "settings", "choice"),
    [
        ("smollm3", {}, FusingChoice("liger")),
        ("gemma2", {}, FusingChoice("liger")),
        ("qwen3_moe", {}, FusingChoice("liger", "Liger's kernels do not fit the model's MLPs")),
        ("llama", {"intermediate_size": 65537}, FusingChoice("liger", "Liger's kernels do not fit the model's MLPs")),
        ("cohere", {}, FusingChoice("liger", "Liger's kernels do not fit the model's norms and RoPE")),
        ("gpt2", {}, FusingChoice(None, "the model has no part like Llama's")),
    ],
)
def test_liger_is_the_default_on_cuda_and_what_it_leaves_out_is_named(family, settings, choice):
    with torch.device("meta"):
        model = tiny.model(family, **settings)

    assert choose(model, "auto", "cuda", in_half=True) == choice


def test_without_liger_the_default_gives_the_reason_and_asking_for_it_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)

    assert choose(tiny.model(), "auto", "cuda", in_half=True) == FusingChoice(None, "liger-kernel is not installed")
    with pytest.raises(UserError, match="kernels: liger needs liger_kernel, which is not installed"):
        choose(tiny.model(), "liger", "cuda", in_half=True)


@needs_liger
def test_liger_is_refused_where_it_cannot_work(llama, rows):
    with pytest.raises(UserError, match="liger needs a CUDA device"):
        fit(SFTModule(llama, kernels="liger"), SFTData("chats.jsonl"))
    with pytest.raises(UserError, match="not both"):
        SFTModule(llama, kernels="liger", compile=True)
    with pytest.raises(UserError, match="no part like Llama's"):
        choose(tiny.model("gpt2"), "liger", "cuda", in_half=True)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() == "lit_llm::fused_kernel":
            self.count += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("family", "norms", "ropes"), [("llama", 5, 2), ("smollm3", 5, 1), ("qwen3", 9, 2)])
def test_on_fake_tensors_each_norm_mlp_and_rope_is_one_launch_forward_and_one_backward(family, norms, ropes):
    model = uneven(family)
    mlps = 2

    with FakeTensorMode(allow_non_fake_inputs=True), fused(model, "liger-traced"), Launches() as launches:
        loss_and_gradients(model)

    assert launches.count == 2 * (norms + mlps + ropes)


@pytest.mark.slow
@needs_liger
def test_liger_s_kernels_in_triton_s_interpreter():
    tests = Path(__file__).with_name("liger_interpreted.py")
    command = [sys.executable, "-m", "pytest", "-n", "0", "-q", "-p", "no:cacheprovider", tests]

    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout


@pytest.mark.gpu
@needs_liger
@pytest.mark.parametrize("way", ["full", "lora", "checkpointed"])
@pytest.mark.parametrize("family", SETTINGS)
def test_liger_gives_the_model_s_own_loss_and_gradients_on_a_gpu(family, way):
    last = torch.device("cuda", torch.cuda.device_count() - 1)  # not the current device, if there are several

    assert_own_loss_and_gradients(uneven(family, way).to(last), "liger")


@pytest.mark.gpu
@needs_liger
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "32-true"])
def test_a_run_on_a_gpu_takes_liger_by_default(precision, llama, rows):
    module = SFTModule(llama)
    data = SFTData("chats.jsonl", global_batch_size=4, shuffle=False)

    curves = fit(module, data, accelerator="cuda", devices=1, precision=precision)

    assert module.policy_forward.fusing == "liger"
    assert curves["train/loss"][0] == pytest.approx(plain.sft_loss(tiny.model(), rows[:4]).item(), rel=0.02)


@pytest.mark.gpu
@needs_liger
@pytest.mark.parametrize(("scale", "cap"), MAPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocabulary", [50, 50_257, 128_256])
def test_the_log_prob_kernel_equals_log_softmax_on_a_gpu(vocabulary, dtype, scale, cap):
    assert_scores_as_log_softmax(vocabulary, scale, cap, dtype, "cuda")
