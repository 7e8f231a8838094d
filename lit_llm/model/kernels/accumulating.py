"""Adds a matmul's result to an fp32 gradient. On CUDA the result of 16-bit factors is never written by itself."""

import torch
from torch import Tensor


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, outside autograd. A trace's fake tensors take CUDA's way."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda or type(total) is not Tensor:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right
