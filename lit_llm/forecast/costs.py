"""What one operator costs: the FLOPs that it computes, and the bytes that it reads and writes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_llm.compat import torch_ops
from lit_llm.compat.torch_ops import OpOverload, named_arguments, tensors_in
from lit_llm.forecast.gpus import Gpu, Unit
from lit_llm.model.flops import causal_pairs

aten = torch.ops.aten

# They allocate or rename memory, and launch no kernel.
_FREE = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    torch_ops.UNSAFE_VIEW,
    aten.lift_fresh,
}
# They read nothing of their first argument.
_OVERWRITING = {
    aten.copy_,
    aten.fill_,
    aten.zero_,
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
}
# They read only as much of their first argument as they write.
_GATHERING = {aten.embedding, aten.index_select, aten.gather, aten.index}
# They touch only as much of their first argument as their source has.
_SCATTERING = {aten.index_add_, aten.index_copy_, aten.index_put_, aten.scatter_, aten.scatter_add_}

_MATMULS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_, torch_ops.GROUPED_MM}
# Forward there are two matmuls for each pair. Backward there are five, since the scores are recomputed.
_ATTENTION_MATMULS = {
    torch_ops.CUDA_FLASH_FORWARD: 2,
    torch_ops.CUDA_FLASH_BACKWARD: 5,
    torch_ops.CPU_FLASH_FORWARD: 2,
    torch_ops.CPU_FLASH_BACKWARD: 5,
}


@dataclass(frozen=True)
class Cost:
    """One kernel. Only matmuls and attention have FLOPs: all others are assumed to be memory-bound."""

    operator: str
    bytes: int
    flops: int = 0
    unit: Unit = "half"

    def seconds(self, gpu: Gpu, tf32: bool = False) -> float:
        unit: Unit = "tf32" if tf32 and self.unit == "fp32" else self.unit
        return max(self.flops / gpu.flops_per_second(unit), self.bytes / gpu.bytes_per_second)


def cost_of(operator: OpOverload, args: tuple, kwargs: dict[str, Any], result: Any) -> Cost | None:
    """None for an operator that launches no kernel."""
    packet = operator.overloadpacket
    if operator.is_view or packet in _FREE:
        return None
    moved = _bytes_moved(packet, args, kwargs, result)
    if packet in _MATMULS:
        named = named_arguments(operator, args, kwargs)
        right = named["mat2"] if "mat2" in named else named["batch2"]
        left = named.get("mat1", named.get("batch1", named["self"]))
        flops = 2 * left.numel() * right.shape[-1]
        return Cost(packet.__name__, moved, flops, "fp32" if left.dtype == torch.float32 else "half")
    if packet in _ATTENTION_MATMULS:
        flops = _ATTENTION_MATMULS[packet] * _score_flops(named_arguments(operator, args, kwargs))
        return Cost(packet.__name__, moved, flops, "flash")
    return Cost(packet.__name__, moved)


def _bytes_moved(packet: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    read = [args, {name: value for name, value in kwargs.items() if name != "out"}]
    if packet in _OVERWRITING:
        return _bytes(args[1:]) + _bytes(result)
    if packet in _GATHERING:
        return _bytes(args[1:]) + 2 * _bytes(result)
    if packet in _SCATTERING:
        return 3 * _bytes(args[1:])
    return _bytes(read) + _bytes(result)


def _bytes(values: Any) -> int:
    """The bytes of the tensors among `values`. A broadcast dimension is read once."""
    total = 0
    for tensor in tensors_in(values):
        sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        total += math.prod(sizes) * tensor.element_size()
    return total


def _score_flops(named: dict[str, Any]) -> int:
    """The FLOPs of one matmul over all the (query, key) pairs that an attention call does not mask."""
    query = named["query"]
    if "cum_seq_q" in named:  # [tokens, heads, width]
        queries = np.diff(named["cum_seq_q"].tolist())
        keys = np.diff(named["cum_seq_k"].tolist())
    else:  # [rows, heads, tokens, width]
        queries = np.full(query.shape[0], query.shape[2])
        keys = np.full(query.shape[0], named["key"].shape[2])
    if named.get("is_causal"):
        left = named.get("window_size_left")
        reach = keys if left is None or left < 0 else np.minimum(keys, left + 1)
        pairs = causal_pairs(keys, reach) - causal_pairs(keys - queries, reach)
    else:
        pairs = int((queries * keys).sum())
    return 2 * pairs * query.shape[1] * query.shape[-1]
