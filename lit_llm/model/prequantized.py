"""Checkpoints that bitsandbytes has quantised. Their layers become ordinary ones, with the files' own values."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from lit_llm.model.layers import layers_of
from lit_llm.model.quantized_tensor import Bits, QuantizedStorage, dequantize_weights
from lit_llm.model.towers import tower_names
from lit_llm.model.weight_files import BITSANDBYTES, quantization_method, quantization_of


@dataclass(frozen=True)
class Prequantized:
    """What a checkpoint's config says of its quantised layers.

    Attributes:
        skipped: Patterns of the linear layers that are not quantised.
    """

    bits: Bits
    skipped: tuple[str, ...]

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self | None:
        settings = quantization_of(config)
        if not settings or quantization_method(config) != BITSANDBYTES:
            return None
        return cls(4 if settings.get("load_in_4bit") else 8, tuple(settings.get("llm_int8_skip_modules") or ()))

    def covers(self, name: str, module: nn.Module) -> bool:
        """Whether this module of the model's layers is loaded quantised."""
        return type(module) is nn.Linear and should_convert_module(name, list(self.skipped))


def replace_bitsandbytes_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Turn bitsandbytes' layers into ordinary ones. Only the text model's stack keeps quantised weights."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for name, module in list(model.named_modules()):
        if isinstance(module, Linear4bit | Linear8bitLt):
            model.set_submodule(name, _ordinary(module, _storage(module, isinstance(module, Linear4bit)), dtype))
    model.hf_quantizer.remove_quantization_config(model)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_device_map"):
        vars(model).pop(flag, None)

    in_stack = set(layers_of(model).modules())
    for module in model.modules():
        if isinstance(module, nn.Linear) and module not in in_stack:
            dequantize_weights(module)
    for name in tower_names(model):
        dequantize_weights(model.get_submodule(name))


def _storage(layer: Any, is_4bit: bool) -> QuantizedStorage:
    weight = layer.weight
    shape = torch.Size([layer.out_features, layer.in_features])
    storage = QuantizedStorage(4 if is_4bit else 8, shape, weight.device)
    if is_4bit:  # the file may hold the bytes as floats, as older sharding needed
        storage.values = weight.data.flatten().view(torch.uint8).unsqueeze(1)
        storage.scales = weight.quant_state
    else:
        storage.values = weight.data
        storage.scales = layer.state.SCB if weight.SCB is None else weight.SCB
    return storage


def _ordinary(layer: Any, storage: QuantizedStorage, dtype: torch.dtype) -> nn.Module:
    if layer.source_cls is Conv1D:  # GPT-2's weights are transposed, and small enough to dequantise
        with torch.device("meta"):
            ordinary = Conv1D(layer.out_features, layer.in_features)
        ordinary.weight = nn.Parameter(storage.dequantize().T.contiguous().to(dtype))
    else:
        ordinary = nn.Linear(layer.in_features, layer.out_features, device="meta")
        ordinary.weight = storage.as_parameter(dtype)
    ordinary.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().to(dtype))
    return ordinary.train(layer.training)
