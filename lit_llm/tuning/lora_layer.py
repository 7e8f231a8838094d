"""peft's adapted linear layer, without its three temporary tensors as large as the output."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class AccumulatingLinear(lora.Linear):
    """The adapter's second product is added straight into the base's output. Anything unusual is left to peft."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # In 16 bits this rounds once where peft does twice, and validation is to score what an adapter's users get.
        if args or kwargs or not torch.is_grad_enabled() or not self._is_ordinary(x):
            return super().forward(x, *args, **kwargs)
        (name,) = self.active_adapters
        rows = x.flatten(0, -2)
        output = self.base_layer(rows)
        low, up = self.lora_A[name](self.lora_dropout[name](rows)), self.lora_B[name].weight.to(output.dtype)
        # In this layout all three of its products are two to three times as fast on a CPU.
        return output.addmm_(low, up.T.contiguous(), alpha=self.scaling[name]).unflatten(0, x.shape[:-1])

    def _is_ordinary(self, x: Tensor) -> bool:
        if self.disable_adapters or self.merged or self.lora_variant or list(self.lora_B) != self.active_adapters:
            return False
        up, *others = self.lora_B.values()
        # Hooks are how ZeRO-3 and tensor parallelism divide a layer.
        is_divided = self.base_layer._forward_hooks or up._forward_pre_hooks
        is_cast = x.dtype == up.weight.dtype or torch.is_autocast_enabled(x.device.type)
        return is_cast and x.ndim > 1 and up.bias is None and not others and not is_divided


def accumulate_in_place(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            module.__class__ = AccumulatingLinear
