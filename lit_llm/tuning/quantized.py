"""Which of a model's weights are quantised during training, and the ways there and back."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_llm.model.copying import copy_with
from lit_llm.model.quantized_tensor import Bits, QuantizedStorage, QuantizedTensor
from lit_llm.model.spilling import is_spilling, spill


def quantized_parameter(weight: Tensor, bits: Bits, device: torch.device, *, keep_master: bool) -> nn.Parameter:
    storage = QuantizedStorage(bits, weight.shape, device, weight if keep_master else None)
    storage.quantize(weight)
    return storage.as_parameter(weight.dtype)


def quantizable(model: nn.Module) -> list[nn.Parameter]:
    """The large matrices. Routers and recurrent weights are left out: they are small, and sensitive to rounding."""
    found = []
    for path, module in model.named_modules():
        path = path.replace(".base_layer", "")
        is_matrix = isinstance(module, nn.Linear | Conv1D | nn.Embedding) and not path.endswith(("gate", "router"))
        for name, weight in module.named_parameters(recurse=False):
            if "bias" not in name and (is_matrix or (weight.ndim == 3 and "experts" in path)):
                found.append(weight)
    return list(dict.fromkeys(found))


def full_precision(weight: Tensor) -> Tensor:
    """A plain tensor: `weight` itself, or if it is quantised its master weight, or failing that its rounded values."""
    if not isinstance(weight, QuantizedTensor):
        return weight.detach()
    return weight.dequantized() if weight.quantized.master is None else weight.quantized.master.detach()


def cpu_copy(model: nn.Module, may_share: bool = False) -> Any:
    """A copy of `model` with plain fp32 weights on the CPU. A copy that will only be read `may_share` the weights.

    While `spilling`, it shares the weights in their present dtype, and `merge_lora` copies them a layer at a time.
    """
    copies = {}
    for weight in model.parameters():
        plain = full_precision(weight)
        if not is_spilling():
            plain = plain.to("cpu", torch.float32, copy=not may_share)
        elif isinstance(weight, QuantizedTensor):
            plain = spill(plain)
        copies[id(weight)] = nn.Parameter(plain, weight.requires_grad)
    return copy_with(model, copies).cpu()


class ParameterSlots:
    """Maps each parameter to its (module, name) pairs, so that it can be swapped for a quantised copy."""

    def __init__(self, model: nn.Module) -> None:
        self._slots: dict[Tensor, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                self._slots.setdefault(weight, []).append((module, name))

    def swap(self, weight: Tensor, replacement: Tensor) -> None:
        for module, name in self._slots[weight]:
            setattr(module, name, replacement)
