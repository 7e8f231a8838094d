"""Liger's real kernels on a CPU. test_liger.py runs these in a process with TRITON_INTERPRET set before any import."""

import numpy as np
import pytest
import torch
import triton.language as tl
from liger_kernel.ops import geglu, rms_norm
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from lit_llm.model.kernels import liger_fakes
from lit_llm.model.kernels.fusing import fused
from lit_llm.model.self_check import choose_forward
from tests.model.kernels.fused_models import assert_own_loss_and_gradients, loss_and_gradients, uneven
from tests.model.kernels.log_prob_kernel import MAPS, assert_scores_as_log_softmax

CASES = [("smollm3", "checkpointed"), ("qwen3", "lora"), ("gemma2", "full"), ("olmo2", "full"), ("phi", "full")]


@pytest.fixture(autouse=True)
def complete_interpreter(monkeypatch):
    """The interpreter lacks CUDA's own library, and leaves a float argument as Python's where it should be a scalar."""
    convert = interpreter._implicit_cvt

    def with_scalars(argument):
        if isinstance(argument, float):
            return tl.tensor(interpreter.TensorHandle(np.float32([argument]), tl.float32), tl.float32)
        return convert(argument)

    monkeypatch.setattr(interpreter, "_implicit_cvt", with_scalars)
    monkeypatch.setattr(rms_norm, "rsqrt", lambda x: tl.rsqrt(x))
    monkeypatch.setattr(geglu, "tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)


@pytest.mark.parametrize(("family", "way"), CASES)
def test_liger_gives_the_model_s_own_loss_and_gradients(family, way):
    assert_own_loss_and_gradients(uneven(family, way), "liger")


def test_so_it_does_for_several_rows():
    assert_own_loss_and_gradients(uneven(), "liger", rows=2)


def test_liger_passes_the_self_check():
    assert choose_forward(uneven(), 100, kernels="liger").fusing == "liger"


@pytest.mark.parametrize(("scale", "cap"), MAPS)
@pytest.mark.parametrize("vocabulary", [50, 20_001])
def test_the_log_prob_kernel_equals_log_softmax(vocabulary, scale, cap):
    assert_scores_as_log_softmax(vocabulary, scale, cap, torch.float32, "cpu")


class Traffic(TorchDispatchMode):
    """Every allocation, operator, launch and saved tensor in order, each tensor by its storage, size and dtype."""

    def __init__(self):
        super().__init__()
        self.events = []
        self.storages = {}  # kept alive, so that no address is used twice

    def described(self, tensors):
        descriptions = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            number, _ = self.storages.setdefault(storage.data_ptr(), (len(self.storages), storage))
            descriptions.append((number, tensor.numel(), str(tensor.dtype)))
        return sorted(descriptions)

    def launched(self, reads, writes):
        self.events.append(("launch", self.described(reads), self.described(writes)))

    def saved(self, tensor):
        self.events.append(("saved", self.described([tensor])))
        return tensor

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.lit_llm.fused_kernel.default:
            self.launched(*args)
        elif not operator.is_view:
            outputs = [one for one in tree_leaves(result) if isinstance(one, torch.Tensor)]
            self.events.append(("empty" if "empty" in str(operator) else str(operator), self.described(outputs)))
        return result


def report_launches(traffic, monkeypatch):
    """Tell `traffic` which of its arguments each Triton kernel does load from, and which it does store to."""
    addresses = {"create_masked_load": set(), "create_masked_store": set()}

    def watch(name):
        access = getattr(interpreter.InterpreterBuilder, name)

        def watched(builder, pointers, *rest):
            addresses[name].add(int(pointers.data.flat[0]))
            return access(builder, pointers, *rest)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, watched)

    def is_touched(tensor, touched):
        storage = tensor.untyped_storage()
        return any(0 <= address - storage.data_ptr() < storage.nbytes() for address in touched)

    run = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        with _disable_current_modes():
            run(executor, *args, **kwargs)
        tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
        traffic.launched(*([one for one in tensors if is_touched(one, touched)] for touched in addresses.values()))
        for touched in addresses.values():
            touched.clear()

    for name in addresses:
        watch(name)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)


@pytest.mark.parametrize(("family", "way"), [("smollm3", "full"), ("qwen3", "lora"), ("gemma2", "full")])
def test_the_fakes_allocate_read_write_and_save_what_liger_does(family, way, monkeypatch):
    model = uneven(family, way).half()
    real = Traffic()
    traced = Traffic()
    report_launches(real, monkeypatch)
    monkeypatch.setattr(liger_fakes, "MULTIPROCESSORS", 1)  # as Liger counts a CPU

    for fusing, traffic in (("liger", real), ("liger-traced", traced)):
        traffic.described([*model.parameters(), *model.buffers()])
        with fused(model, fusing), traffic, torch.autograd.graph.saved_tensors_hooks(traffic.saved, lambda one: one):
            loss_and_gradients(model)

    assert any(event[0] == "launch" for event in real.events)
    assert traced.events == real.events
