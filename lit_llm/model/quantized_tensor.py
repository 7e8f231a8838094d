"""Frozen weights in 8 or 4 bits, by bitsandbytes, as a tensor subclass.

A `QuantizedTensor` is dequantised for each operation that reads it, and autograd saves only its quantised form. So it
works in any module, unchanged: linear layers, embeddings, stacked experts and peft's wrappers.
"""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lit_llm.compat.tensor_subclass import is_to_copy, make_wrapper, map_instances
from lit_llm.model.spilling import spill

Bits = Literal[4, 8]
View = Callable[[Tensor], Tensor]


class QuantizedStorage:
    """A weight's quantised values and scales on the device, and optionally its unrounded `master` weight."""

    values: Tensor
    scales: Any  # in 8 bits a tensor with one scale a row, and in 4 bits bitsandbytes' `QuantState`

    def __init__(self, bits: Bits, shape: torch.Size, device: torch.device, master: Tensor | None = None) -> None:
        self.bits = bits
        self.shape = shape
        self.device = device
        self.master = master

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """The values, and the scale of each row or block. The rest of `scales` is small."""
        return self.values, self.scales if self.bits == 8 else self.scales.absmax

    @tensors.setter
    def tensors(self, tensors: tuple[Tensor, Tensor]) -> None:
        self.values, scales = tensors
        if self.bits == 8:
            self.scales = scales
        else:
            self.scales.absmax = scales

    def as_parameter(self, dtype: torch.dtype) -> nn.Parameter:
        like = torch.empty(self.shape, dtype=dtype, device="meta")
        return nn.Parameter(QuantizedTensor(self, like), requires_grad=False)

    def quantize(self, weight: Tensor) -> None:
        from bitsandbytes import functional as bnb

        rows = weight.detach().to(self.device).flatten(0, -2).contiguous()
        if self.bits == 8:  # the CUDA kernel reads fp16, and every device must give the same values
            self.values, self.scales, _ = bnb.int8_vectorwise_quant(rows.half())
        else:
            self.values, self.scales = bnb.quantize_4bit(rows, quant_type="nf4", compress_statistics=True)

    def quantize_rows(self, rows: slice, weight: Tensor) -> None:
        """Replace some rows of an 8-bit matrix, in which each row has its own scale."""
        part = QuantizedStorage(8, weight.shape, self.device)
        part.quantize(weight)
        self.values[rows] = part.values
        self.scales[rows] = part.scales

    def dequantize(self) -> Tensor:
        from bitsandbytes import functional as bnb

        dequantize = bnb.int8_vectorwise_dequant if self.bits == 8 else bnb.dequantize_4bit
        return dequantize(self.values, self.scales).reshape(self.shape)

    def move(self, device: torch.device) -> None:
        moved = self.scales.to(device)  # None for 4-bit scales, which move in place
        self.scales = self.scales if moved is None else moved
        self.values = self.values.to(device)
        self.device = device


class QuantizedTensor(Tensor):
    """The weight in `quantized`. Its `views`, such as a transpose, are applied after dequantising."""

    quantized: QuantizedStorage
    views: tuple[View, ...]

    def __new__(cls, quantized: QuantizedStorage, like: Tensor, views: tuple[View, ...] = ()) -> Self:
        tensor = make_wrapper(cls, like, quantized.device)
        tensor.quantized = quantized
        tensor.views = views
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.quantized.bits} bits, shape={tuple(self.shape)}, dtype={self.dtype})"

    def dequantized(self) -> Tensor:
        weight = self.quantized.dequantize().to(self.dtype)
        for view in self.views:
            weight = view(weight)
        return weight

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        kwargs = kwargs or {}
        if isinstance(first, QuantizedTensor):
            like = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
            if is_to_copy(operation):
                first.quantized.move(kwargs.get("device") or first.quantized.device)
                return cls(first.quantized, like.to(kwargs.get("dtype") or first.dtype), first.views)
            if operation is torch.ops.aten.copy_.default:
                return first._load(rest[0])
            if operation.is_view and not torch.is_inference_mode_enabled():
                viewed = operation(like, *rest, **kwargs)
                if isinstance(viewed, Tensor):  # `split` and `unbind` give lists
                    views = (*first.views, lambda weight: operation(weight, *rest, **kwargs))
                    return cls(first.quantized, viewed, views)
        args, kwargs = map_instances(QuantizedTensor, QuantizedTensor.dequantized, (args, kwargs))
        with torch.inference_mode(torch.is_inference_mode_enabled() and not operation.is_view), torch.no_grad():
            return operation(*args, **kwargs)

    def _load(self, weight: Tensor) -> Self:
        """`copy_`, as `load_state_dict` calls it. A master weight in a narrower dtype is replaced, to round nothing."""
        if isinstance(weight, QuantizedTensor) and weight.quantized is self.quantized:
            return self
        master = self.quantized.master
        if master is not None:
            is_wide_enough = torch.promote_types(master.dtype, weight.dtype) == master.dtype
            master.data = master.data.copy_(weight) if is_wide_enough else weight.to("cpu", copy=True)
        self.quantized.quantize(weight)
        return self


def stored_tensors(weight: Tensor) -> tuple[Tensor, ...]:
    """The plain tensors that hold `weight`."""
    return weight.quantized.tensors if isinstance(weight, QuantizedTensor) else (weight,)


def dequantize_weights(model: nn.Module) -> None:
    """Give `model` a plain weight in place of each quantised one."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, QuantizedTensor):
                setattr(module, name, nn.Parameter(spill(weight.dequantized())))
