"""Attention over a prefix tree, as an implementation that any model with transformers' interface can call.

A segment's keys are those of its ancestors and then its own: a whole sequence so far, in order. So each segment is
ordinary causal attention, with the queries aligned to the end of the keys, and a window means what it always does.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from lit_llm.batch import Segment
from lit_llm.model.cascade import Cascade, Run, runs_of

TREE_ATTENTION = "lit_llm_tree"

Kernel = Literal["varlen", "sdpa"]


class Unsupported(Exception):
    """The model asks for something that the fast path cannot give exactly."""


class Tree:
    """A batch's segments, and what the kernels derive from them once for all layers."""

    def __init__(self, segments: tuple[Segment, ...], device: torch.device, kernel: Kernel = "sdpa") -> None:
        self.segments, self.device, self.kernel = segments, device, kernel
        self.sizes = [segment.end - segment.start for segment in segments]
        self.lineages: list[list[int]] = []  # each segment's ancestors from the root down, and then itself
        for number, segment in enumerate(segments):
            self.lineages.append([*(self.lineages[segment.parent] if segment.parent >= 0 else []), number])
        self.key_sizes = [sum(self.sizes[i] for i in lineage) for lineage in self.lineages]
        self._masks: dict[tuple[int, int, int | None, torch.dtype], Tensor] = {}

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """[queries, keys], to add to the scores."""
        if (shape := (queries, keys, window, dtype)) not in self._masks:
            places = torch.arange(keys, device=self.device)
            back = places[keys - queries :, None] - places
            hidden = (back < 0) | (back >= (window or keys))
            self._masks[shape] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[shape]

    def gathered(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple:
        """All of the row's tokens, for the heads that this rank attends with. Here it has all of both already."""
        return query, key, value, sinks

    def returned(self, output: Tensor) -> Tensor:
        """The reverse, for the output."""
        return output

    @cached_property
    def runs(self) -> list[Run]:
        return runs_of(self.segments)

    @cached_property
    def varlen_layout(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """Which keys to gather (None where nothing is shared), and the bounds of each segment's queries and keys."""
        gather = None
        if self.key_sizes != self.sizes:
            spans = [self.segments[i] for lineage in self.lineages for i in lineage]
            gather = torch.cat([torch.arange(span.start, span.end) for span in spans]).to(
                self.device, non_blocking=True
            )
        bounds = [list(accumulate(sizes, initial=0)) for sizes in (self.sizes, self.key_sizes)]
        query_bounds, key_bounds = torch.tensor(bounds, dtype=torch.int32).to(self.device, non_blocking=True)
        return gather, query_bounds, key_bounds


@dataclass(frozen=True)
class _Locality:
    """Takes the place of a local layer's mask."""

    size: int
    slides: bool


def _describe_mask(config: PreTrainedConfig, local_size: int | None = None, **_: Any) -> _Locality | None:
    # Some models tell their attention function of a window, but all of them put it in the mask.
    return _Locality(local_size, local_size != getattr(config, "attention_chunk_size", None)) if local_size else None


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    prefix_tree: Tree | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend from `query` [1, heads, tokens, width], giving [1, tokens, heads, width]. `s_aux` are sink logits."""
    if prefix_tree is None:
        raise Unsupported("its layers do not pass arguments on to their attention")
    if not isinstance(attention_mask, _Locality | None) or others.get("position_bias") is not None:
        raise Unsupported("its attention has a mask or bias of its own")
    if attention_mask and not attention_mask.slides:
        raise Unsupported("it attends in chunks")
    window = attention_mask.size if attention_mask else None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(device)) for part in (query, key, value))

    query, key, value, s_aux = prefix_tree.gathered(query, key, value, s_aux)
    suits_flash = softcap is None and s_aux is None and not dropout and query.shape[-1] == value.shape[-1]
    sees_all = window is None or window >= max(prefix_tree.key_sizes)
    if suits_flash and prefix_tree.kernel == "varlen" and query.itemsize == 2:
        output = _all_segments(query, key, value, prefix_tree, window, scale)
    elif suits_flash and sees_all and device == "cpu" and query.dtype == torch.float32:
        rows = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
        output = Cascade.apply(*rows, prefix_tree.runs, scale)
    else:
        output = _each_segment(query, key, value, prefix_tree, window, dropout, scale, softcap, s_aux)
    return prefix_tree.returned(output).contiguous(), None


def _each_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Tree,
    window: int | None,
    dropout: float,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    # One split has one backward pass, where a slice for each segment would each fill a whole row with zeros.
    queries, keys, values = (part.split(tree.sizes, dim=2) for part in (query, key, value))
    outputs = []
    for q, lineage in zip(queries, tree.lineages, strict=True):
        k, v = (_joined([parts[i] for i in lineage], dim=2) for parts in (keys, values))
        shape = q.shape[2], k.shape[2], window, q.dtype
        if softcap is None and sinks is None:
            is_triangle = len(lineage) == 1 and (window is None or window >= k.shape[2])
            output = _sdpa(q, k, v, None if is_triangle else tree.mask(*shape), dropout, scale)
        else:
            output = _explicit(q, k, v, tree.mask(*shape), dropout, scale, softcap, sinks)
        outputs.append(output.transpose(1, 2))
    return _joined(outputs, dim=1)


def _all_segments(query: Tensor, key: Tensor, value: Tensor, tree: Tree, window: int | None, scale: float) -> Tensor:
    """One call of the variable-length flash kernel."""
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    gather, query_bounds, key_bounds = tree.varlen_layout
    if gather is not None:
        key, value = key.index_select(0, gather), value.index_select(0, gather)
    layout = query_bounds, key_bounds, max(tree.sizes), max(tree.key_sizes)
    reach = (window - 1 if window else -1, 0)
    output = varlen_attn(query, key, value, *layout, scale=scale, window_size=reach, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[None]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    if query.device.type != "cpu":  # there, the kernel that takes masks and fp32 knows no grouped heads
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
    )


def _explicit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    dropout: float,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention written out, for the soft caps and sinks that no fused kernel takes."""
    scores = query @ _for_each_head(key, query).mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = (scores + mask).float()
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, dropout) @ _for_each_head(value, query)


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], dim=1)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, _describe_mask)
