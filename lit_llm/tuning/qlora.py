"""QLoRA: adapters on frozen layers that are quantised, in the base's files or as they move to the device."""

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_llm.model.adapter_stage import base_name
from lit_llm.model.layers import Settle, layers_of
from lit_llm.model.prequantized import Prequantized
from lit_llm.model.quantized_tensor import Bits, QuantizedTensor
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.quantized import ParameterSlots, quantizable, quantized_parameter


class OnQuantizedBase(ActiveSet):
    """The frozen layers are quantised one matrix at a time.

    Args:
        only: Quantise no layer but those that these files have quantised.
    """

    def __init__(self, model: PreTrainedModel, bits: Bits, only: Prequantized | None = None) -> None:
        super().__init__(model)
        self.bits = bits
        self.only = only

    def quantization(self) -> tuple[int, int]:
        return sum(weight.numel() for weight in self._frozen_matrices()), self.bits

    def quantize(self, part: nn.Module, device: torch.device, settle: Settle) -> None:
        slots = ParameterSlots(part)
        in_part = set(part.parameters())
        for weight in self._frozen_matrices():
            if weight in in_part and not isinstance(weight, QuantizedTensor):
                settle(weight, device)
                slots.swap(weight, quantized_parameter(weight, self.bits, device, keep_master=False))
                weight.data = weight.new_empty(0)

    def place(self, device: torch.device, settle: Settle) -> None:
        self.quantize(self.model, device, settle)
        super().place(device, settle)

    def _frozen_matrices(self) -> list[nn.Parameter]:
        layers = layers_of(self.model)
        if self.only is None:
            return [weight for weight in quantizable(layers) if not weight.requires_grad]
        loaded: list[nn.Parameter] = [one for one in layers.parameters() if isinstance(one, QuantizedTensor)]
        if loaded:
            return loaded
        # A forecast's model has no weights, so the config has to tell.
        in_layers = set(layers.modules())
        modules = ((base_name(name), module) for name, module in self.model.named_modules() if module in in_layers)
        covered = (module.weight for name, module in modules if self.only.covers(name, module))
        return [weight for weight in covered if isinstance(weight, nn.Parameter) and not weight.requires_grad]
