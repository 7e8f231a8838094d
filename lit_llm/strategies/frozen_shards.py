"""Shards a frozen model, such as a teacher, by FSDP2. It has no gradients, so this goes with any strategy."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from lit_llm.model.layers import layers_of, move_buffers, weights_outside
from lit_llm.policy import Policy
from lit_llm.strategies.quantized_shards import hand_bytes_to_fsdp


def shard_layers(frozen: Policy, mesh: DeviceMesh, device: torch.device, cpu_offload: bool) -> None:
    """A layer is whole only while it computes. The embeddings and the head stay whole, for the chunks of logits."""
    model = frozen.model
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if cpu_offload else OffloadPolicy()
    unsharded = set(weights_outside(model))
    move_buffers(model, device)
    for weight in unsharded:
        frozen.settle(weight, device)
    for layer in (layer for layer in layers_of(model) if any(True for _ in layer.parameters())):
        frozen.active.quantize(layer, device, frozen.settle)
        for weight in layer.parameters():
            frozen.settle(weight, device)
        quantized = hand_bytes_to_fsdp(layer)
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=quantized, offload_policy=offload)
        unsharded |= quantized
    # Under a common root, each layer's all-gather overlaps with the computation of the layer before.
    fully_shard(model, mesh=mesh, ignored_params=unsharded)
