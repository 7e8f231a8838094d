import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore

from lit_llm.compat import torch_ops
from lit_llm.compat.torch_ops import FakeTensorMode, OpOverload, TorchDispatchMode


class Recorder(TorchDispatchMode):
    """Keeps each dispatched operator's arguments by name."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert isinstance(operator, OpOverload)
        self.calls[operator.overloadpacket] = torch_ops.named_arguments(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


def test_the_cpu_flash_operators_give_sdpas_output_lse_and_gradients():
    inputs = [part.requires_grad_() for part in torch.randn(3, 1, 2, 5, 8)]
    query, key, _ = inputs
    expected = F.scaled_dot_product_attention(*inputs, scale=1.0)
    d_output = torch.randn_like(expected)

    output, lse = torch_ops.CPU_FLASH_FORWARD(*inputs, scale=1.0)
    gradients = torch_ops.CPU_FLASH_BACKWARD(d_output, *inputs, output, lse, dropout_p=0.0, is_causal=False, scale=1.0)

    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(lse, (query @ key.mT).logsumexp(-1))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, d_output))


def test_the_cuda_flash_operators_take_variable_lengths_a_window_and_an_lse():
    lengths = torch.tensor([0, 2, 5], dtype=torch.int32)
    layout = {"cum_seq_q": lengths, "cum_seq_k": lengths, "max_q": 3, "max_k": 3, "dropout_p": 0.0, "is_causal": True}
    layout |= {"scale": 1.0, "window_size_left": 1, "window_size_right": 0}

    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(5, 2, 8, dtype=torch.bfloat16)
        output, lse, state, unused, _ = torch_ops.CUDA_FLASH_FORWARD(x, x, x, return_debug_mask=False, **layout)
        gradients = torch_ops.CUDA_FLASH_BACKWARD(
            x, x, x, x, out=output, logsumexp=lse, rng_state=state, unused=unused, **layout
        )

    assert lse.shape == (2, 5)
    assert [gradient.shape for gradient in gradients] == [x.shape] * 3


def test_public_functions_dispatch_to_the_operators_that_a_trace_knows():
    x = torch.ones(2, 8, 8, dtype=torch.bfloat16)

    with Recorder() as recorder:
        x @ x[0]
        F.grouped_mm(x, x.mT)

    assert torch_ops.UNSAFE_VIEW in recorder.calls
    assert recorder.calls[torch_ops.GROUPED_MM].keys() >= {"self", "mat2"}


def test_fake_tensors_take_no_memory():
    with FakeTensorMode():
        assert torch.zeros(2**50).untyped_storage().device.type == "meta"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_gives_a_linear_layers_output():
    x, weight = torch.randn(2, 4, 8)
    bias = torch.randn(4)

    torch.testing.assert_close(torch_ops.onednn_linear(x, weight, bias), F.linear(x, weight, bias))


def test_the_output_of_tensor_parallelisms_all_reduce_is_an_async_collective():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
        reduced = partial.redistribute(placements=[Replicate()], async_op=True).to_local()

        assert torch_ops.is_async_collective(reduced)
        assert not torch_ops.is_async_collective(reduced.clone())
    finally:
        dist.destroy_process_group()


def test_tensors_are_found_at_any_depth():
    first, second = torch.ones(2)

    assert torch_ops.tensors_in((1, [first], {"out": (second, None)})) == [first, second]
