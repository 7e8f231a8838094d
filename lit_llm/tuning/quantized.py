"""Frozen weights in 8 or 4 bits, by bitsandbytes, behind the face of an ordinary tensor.

A `QuantizedTensor` is dequantised for each operation that reads it, and autograd saves only its quantised form. So it
works in any module, unchanged: linear layers, embeddings, stacked experts and peft's wrappers.
"""

import copy
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from lit_llm.model.spilling import is_spilling

Bits = Literal[4, 8]
View = Callable[[Tensor], Tensor]

aten = torch.ops.aten


class QuantizedStorage:
    """A weight's codes and scales on the device, and its `master` elsewhere if it has one."""

    def __init__(self, weight: Tensor, bits: Bits, device: torch.device, keep_master: bool) -> None:
        self.bits, self.shape, self.device = bits, weight.shape, device
        self.master = weight if keep_master else None
        self.pack(weight)

    def pack(self, weight: Tensor) -> None:
        from bitsandbytes import functional as bnb

        rows = weight.detach().to(self.device).flatten(0, -2).contiguous()
        if self.bits == 8:  # the CUDA kernel reads fp16, and every device is to give the same codes
            self.values, self.scales, _ = bnb.int8_vectorwise_quant(rows.half())
        else:
            self.values, self.scales = bnb.quantize_4bit(rows, quant_type="nf4", compress_statistics=True)

    def unpack(self) -> Tensor:
        from bitsandbytes import functional as bnb

        unpack = bnb.int8_vectorwise_dequant if self.bits == 8 else bnb.dequantize_4bit
        return unpack(self.values, self.scales).reshape(self.shape)

    def move(self, device: torch.device) -> None:
        # bitsandbytes' 4-bit scales move in place, and return nothing.
        moved = self.scales.to(device)
        self.device, self.values, self.scales = device, self.values.to(device), self.scales if moved is None else moved


class QuantizedTensor(Tensor):
    """The weight that `codes` stand for, seen through `views` such as a transpose."""

    quantized: QuantizedStorage
    views: tuple[View, ...]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: QuantizedStorage, like: Tensor, views: tuple[View, ...] = ()) -> Self:
        packed = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=codes.device)
        packed.quantized, packed.views = codes, views
        return packed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.quantized.bits} bits, shape={tuple(self.shape)}, dtype={self.dtype})"

    def unpacked(self) -> Tensor:
        weight = self.quantized.unpack().to(self.dtype)
        for view in self.views:
            weight = view(weight)
        return weight

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if isinstance(first, QuantizedTensor):
            like = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
            if operation is aten._to_copy.default:
                first.quantized.move(kwargs.get("device") or first.quantized.device)
                return cls(first.quantized, like.to(kwargs.get("dtype") or first.dtype), first.views)
            if operation is aten.copy_.default:
                return first._replaced_by(rest[0])
            is_lazy = operation.is_view and not torch.is_inference_mode_enabled()
            if is_lazy and isinstance(seen := operation(like, *rest, **kwargs), Tensor):
                return cls(first.quantized, seen, (*first.views, lambda weight: operation(weight, *rest, **kwargs)))
        args, kwargs = tree_map_only(QuantizedTensor, QuantizedTensor.unpacked, (args, kwargs))
        with torch.inference_mode(torch.is_inference_mode_enabled() and not operation.is_view), torch.no_grad():
            return operation(*args, **kwargs)

    def _replaced_by(self, weight: Tensor) -> Self:
        """What loading a checkpoint does."""
        if not (isinstance(weight, QuantizedTensor) and weight.quantized is self.quantized):
            if (master := self.quantized.master) is not None:
                has_room = torch.promote_types(master.dtype, weight.dtype) == master.dtype
                master.data = master.data.copy_(weight) if has_room else weight.to("cpu", copy=True)
            self.quantized.pack(weight)
        return self


def quantized_parameter(
    weight: Tensor, bits: Bits, device: torch.device, dtype: torch.dtype, keep_master: bool
) -> Tensor:
    like = torch.empty(weight.shape, dtype=dtype, device="meta")
    return nn.Parameter(QuantizedTensor(QuantizedStorage(weight, bits, device, keep_master), like), requires_grad=False)


def quantizable(model: nn.Module) -> list[nn.Parameter]:
    """The large matrices. Routers and recurrences are small, and rounding them would change much."""
    found = []
    for path, module in model.named_modules():
        path = path.replace(".base_layer", "")
        is_product = isinstance(module, nn.Linear | Conv1D | nn.Embedding) and not path.endswith(("gate", "router"))
        for name, weight in module.named_parameters(recurse=False):
            if "bias" not in name and (is_product or (weight.ndim == 3 and "experts" in path)):
                found.append(weight)
    return list(dict.fromkeys(found))


def full_precision(weight: Tensor) -> Tensor:
    """The best that there is of a weight: itself, its master, or what its codes stand for."""
    if not isinstance(weight, QuantizedTensor):
        return weight.detach()
    return weight.unpacked() if weight.quantized.master is None else weight.quantized.master.detach()


def cpu_copy(model: nn.Module, may_share: bool = False) -> Any:
    """A copy with plain fp32 weights, which go straight to the CPU. One that is only read `may_share` them.

    While `spilling`, it shares the weights in the dtype that they have, and `merged` copies them a layer at a time.
    """

    def plain(weight: Tensor) -> Tensor:
        return (
            full_precision(weight)
            if is_spilling()
            else full_precision(weight).to("cpu", torch.float32, copy=not may_share)
        )

    on_host = {id(weight): nn.Parameter(plain(weight), weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, on_host).cpu()


class ParameterSlots:
    """Where a model's weights hang, so that a stand-in can take one's place. A tied weight hangs in several."""

    def __init__(self, model: nn.Module) -> None:
        self._places: dict[Tensor, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                self._places.setdefault(weight, []).append((module, name))

    def swap(self, weight: Tensor, stand_in: Tensor) -> None:
        for module, name in self._places[weight]:
            setattr(module, name, stand_in)
