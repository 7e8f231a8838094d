"""Adds a matmul's result to an fp32 gradient. On CUDA the result of 16-bit factors is never written by itself."""

from functools import cache

import torch
from torch import Tensor

from lit_llm.compat.torch_ops import is_fake

_AMPERE = (8, 0)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, outside autograd. A trace's fake tensors take CUDA's way."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_fp32_output(total.device) or is_fake(total):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


@cache
def _has_fp32_output(device: torch.device) -> bool:
    """Whether the device's matmuls give an fp32 result from 16-bit factors."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE
