"""Where CUDA's autocast differs from the CPU's, under which a trace runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Of the functions that only CUDA's autocast runs in fp32, those that language models use.
_IN_FP32 = {
    "layer_norm",
    "group_norm",
    "pow",
    "__pow__",
    "exp",
    "expm1",
    "log",
    "log1p",
    "rsqrt",
    "reciprocal",
    "softplus",
    "softmax",
    "log_softmax",
    "sum",
    "cumsum",
    "logsumexp",
}


class CudaAutocast(TorchFunctionMode):
    """While the CPU's autocast is on, casts those functions' inputs. Their results stay fp32, and take more memory."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_listed = getattr(function, "__name__", None) in _IN_FP32
        if is_listed and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args = tuple(map(_in_fp32, args))
            kwargs = {name: _in_fp32(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
