"""Lets Liger's kernels run on a CPU, in Triton's interpreter, for rehearsals. TRITON_INTERPRET must be set."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_own_argument = interpreter._implicit_cvt
_own_binary_op = InterpreterBuilder.binary_op


def _argument(value: Any) -> Any:
    """The interpreter leaves a float as Python's, where a compiled kernel gets a scalar tensor."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return _own_argument(value)


def _binary_op(builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, op: Callable) -> TensorHandle:
    """The interpreter keeps bf16 numbers as integers, and would do arithmetic on those."""
    if left.dtype.scalar != tl.bfloat16:
        return _own_binary_op(builder, left, right, op)
    widened = [builder.cast_impl(operand, tl.float32) for operand in (left, right)]
    return builder.cast_impl(_own_binary_op(builder, *widened, op), tl.bfloat16)


def complete() -> None:
    interpreter._implicit_cvt = _argument
    InterpreterBuilder.binary_op = _binary_op
    rms_norm.rsqrt = lambda values: tl.rsqrt(values)  # in place of CUDA's own library
