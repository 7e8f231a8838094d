"""Private operators of torch, and its private tools for tracing operators."""

from typing import Any

import torch
from torch import Tensor

# torch documents these three classes, and exports them from no public module.
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves

# SDPA's flash kernels. The public functions do not take a merged LSE for the backward pass.
CPU_FLASH_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
CPU_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
CUDA_FLASH_FORWARD = torch.ops.aten._flash_attention_forward
CUDA_FLASH_BACKWARD = torch.ops.aten._flash_attention_backward

# Public functions dispatch to these, so a trace must know what they cost.
GROUPED_MM = torch.ops.aten._grouped_mm
UNSAFE_VIEW = torch.ops.aten._unsafe_view


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` by oneDNN. No public function sends ordinary fp32 tensors there."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def is_async_collective(tensor: Tensor) -> bool:
    """Whether `tensor` is the result of a collective that may still be running. Its class is not public."""
    return isinstance(tensor, AsyncCollectiveTensor)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def fills_grad_attributes() -> bool:
    """Within a backward pass: true under a plain `backward()`, and false under `grad()` or `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. torch's pytree functions are not public."""
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def named_arguments(operator: OpOverload, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a dispatched call by name. Only the operator's private schema has the names."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs
