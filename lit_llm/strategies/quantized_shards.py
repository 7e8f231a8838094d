"""Lets FSDP shard quantised weights: it is given their bytes, as frozen parameters of the layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_llm.model.quantized_tensor import QuantizedStorage, QuantizedTensor

# FSDP needs floats, and casts those that are not in its dtype for computing. That is bf16 whenever it casts at all.
_CARRIER = torch.bfloat16


class _Bytes(nn.Module):
    """A tensor of any dtype, as a parameter that FSDP shards and gathers without changing a bit."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.size = tensor.nbytes
        raw = tensor.flatten().view(torch.uint8)
        padded = F.pad(raw, (0, -self.size % _CARRIER.itemsize))
        self.carrier = nn.Parameter(padded.view(_CARRIER), requires_grad=False)

    def gathered(self) -> Tensor:
        """The tensor, without a copy. It exists only while FSDP has the layer whole."""
        return self.carrier.detach().view(torch.uint8)[: self.size].view(self.dtype).view(self.shape)


class _ShardedStorage(QuantizedStorage):
    """Reads its values and scales from what FSDP has gathered, going forward and backward."""

    def __init__(self, whole: QuantizedStorage) -> None:
        super().__init__(whole.bits, whole.shape, whole.device)
        values, scales = whole.tensors
        self.parts = [_Bytes(values), _Bytes(scales)]
        self.scales = whole.scales
        self._forget()

    def dequantize(self) -> Tensor:
        values, scales = self.parts
        self.tensors = values.gathered(), scales.gathered()
        weight = super().dequantize()
        self._forget()
        return weight

    def _forget(self) -> None:
        nothing = torch.empty(0, device=self.device)
        self.tensors = nothing, nothing


def hand_bytes_to_fsdp(layer: nn.Module) -> set[nn.Parameter]:
    """Move the bytes of the layer's quantised weights to new parameters. Gives those weights, for FSDP to ignore."""
    weights = [weight for weight in layer.parameters() if isinstance(weight, QuantizedTensor)]
    parts = []
    for weight in weights:
        storage = _ShardedStorage(weight.quantized)
        weight.quantized = storage
        parts += storage.parts
    if parts:
        layer.quantized_bytes = nn.ModuleList(parts)
    return set(weights)
