"""Counts the kernels and the live memory of whatever runs on fake tensors."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lit_llm.compat.torch_ops import FakeTensorMode, OpOverload, TorchDispatchMode, tensors_in
from lit_llm.forecast.costs import Cost, cost_of
from lit_llm.model.quantized_tensor import QuantizedTensor

aten = torch.ops.aten

_FACTORIES = {aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full}
_MAX_KERNELS = 50_000  # about a minute of tracing. A recurrence that loops over the tokens would take far longer.


class Meter(TorchDispatchMode):
    """Floating-point tensors that are made under it are fake. Indices stay real, so attention's pairs can be counted.

    Args:
        hidden_size: Under tensor parallelism, a tensor with this last dimension is replicated.
        tensor_ranks: The number of ranks over which every other tensor is sharded.

    Attributes:
        live: The bytes that were allocated under the meter, and are not yet freed.
        peak: The highest value of `live`.
    """

    def __init__(self, fake_mode: FakeTensorMode, hidden_size: int | None = None, tensor_ranks: int = 1) -> None:
        super().__init__()
        self.costs: list[Cost] = []
        self.live = 0
        self.peak = 0
        self._fake_mode = fake_mode
        self._hidden_size = hidden_size
        self._tensor_ranks = tensor_ranks

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if QuantizedTensor in types:
            return NotImplemented  # it dequantises itself, and those operators come back here
        kwargs = kwargs or {}
        if operator.namespace == "prim":  # a question about a tensor, such as its device
            return operator(*args, **kwargs)
        if operator.overloadpacket in _FACTORIES and (kwargs.get("dtype") or torch.float32).is_floating_point:
            with self._fake_mode:
                result = operator(*args, **kwargs)
        elif operator is aten.addmm.dtype_out:  # fake tensors take it only in newer versions of torch
            result = kwargs["out"]
        else:
            result = operator(*args, **kwargs)
        cost = cost_of(operator, args, kwargs, result)
        if cost:
            self.costs.append(cost)
        if len(self.costs) > _MAX_KERNELS:
            raise RuntimeError(f"a micro-batch launches more than {_MAX_KERNELS:,} kernels")
        if not operator.is_view:
            self._count_new(tensors_in(result), tensors_in((args, kwargs)))
        return result

    def _count_new(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        known = [tensor.untyped_storage() for tensor in inputs]
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if any(storage is other for other in known):
                continue
            known.append(storage)
            is_replicated = not tensor.ndim or tensor.shape[-1] == self._hidden_size
            size = storage.nbytes() // (1 if is_replicated else self._tensor_ranks)
            self.live += size
            weakref.finalize(storage, self._free, size)
        self.peak = max(self.peak, self.live)

    def _free(self, size: int) -> None:
        self.live -= size
