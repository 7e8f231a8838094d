"""Matmuls in fp32 by oneDNN, on the CPUs where that is faster than torch's own choice.

torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's processors.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lit_llm.compat.torch_ops import onednn_linear

# For a smaller matmul, oneDNN takes longer to generate a kernel for the shape than it saves.
_MIN_MULTIPLY_ADDS = 2**22
_MIN_INNER = 64
_COLUMNS_WORTH_A_COPY = 64  # it copies a left factor that is not contiguous
_KERNELS_TO_KEEP = 48  # a micro-batch needs about 30


@cache
def prefers_onednn() -> bool:
    """Decided by the processor and never by timing, so that a run gives the same numbers again."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether oneDNN is faster for `left` [rows, inner] and `right` [inner, columns]."""
    for matrix in (left, right):
        is_ordinary = type(matrix) in (Tensor, nn.Parameter)  # not sharded, quantised or fake
        if not (is_ordinary and matrix.is_cpu and matrix.dtype == torch.float32):
            return False
    inner, columns = right.shape
    is_large = inner >= _MIN_INNER and len(left) * inner * columns >= _MIN_MULTIPLY_ADDS
    pays = left.is_contiguous() or columns >= _COLUMNS_WORTH_A_COPY
    is_dense = right.is_contiguous() or right.T.is_contiguous()  # for other strides it has only a very slow kernel
    return is_large and pays and is_dense and prefers_onednn() and not torch.is_autocast_enabled("cpu")


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` on any device, by the fastest library. It is not differentiable."""
    if suits_onednn(left, right):
        _limit_kernel_caches()
        left = left[None].contiguous()[0]  # in two dimensions, torch transposes on one thread
        bias = None if bias is None else bias.contiguous()
        return onednn_linear(left, right.T, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


@cache
def _limit_kernel_caches() -> None:
    """Nearly every micro-batch has a new length. The 1,024 kernels that are kept by default would hold a gigabyte."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KERNELS_TO_KEEP))


class Linear(torch.autograd.Function):
    """`F.linear` for `x` [tokens, inputs], with all three matmuls by `matmul`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight_trains = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if weight_trains else None, weight)
        return matmul(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (d_output,) = upstream
        d_x = matmul(d_output, weight) if ctx.needs_input_grad[0] else None
        d_weight = matmul(d_output.T, x) if ctx.needs_input_grad[1] else None
        d_bias = d_output.sum(0) if ctx.needs_input_grad[2] else None
        return d_x, d_weight, d_bias
