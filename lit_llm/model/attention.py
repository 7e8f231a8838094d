"""Attention over a prefix tree, as an implementation that any model with transformers' interface can call.

A token attends to its segment's ancestors and to the earlier tokens of its own segment. Every path saves only its
inputs, its output and one number for each token and head, so memory is linear in the row's tokens.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from lit_llm.model.kernels.blockwise import Blockwise, blocks
from lit_llm.model.kernels.cascade import Cascade
from lit_llm.model.kernels.cpu_flash import cpu_calls
from lit_llm.model.kernels.cuda_flash import WIDEST_HEAD, WIDTH_MULTIPLE, flash_calls
from lit_llm.model.tree import AttentionSpec, Kernel, Tree

TREE_ATTENTION = "lit_llm_tree"


class Unsupported(Exception):
    """The model asks for something that the fast path cannot give exactly."""


@dataclass(frozen=True)
class _LocalMask:
    """Replaces the mask of a layer with sliding-window or chunked attention."""

    size: int
    slides: bool

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Layers that share an earlier layer's keys and values cut the mask to the queries whose logits are wanted."""
        if any(part.start or part.stop is not None for part in index):
            raise Unsupported("it cuts its attention mask")
        return self


def _describe_mask(config: PreTrainedConfig, local_size: int | None = None, **_: Any) -> _LocalMask | None:
    # Only some models pass their window to the attention function, but all of them pass it to the mask function.
    return _LocalMask(local_size, local_size != getattr(config, "attention_chunk_size", None)) if local_size else None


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
    if not isinstance(attention_mask, _LocalMask | None) or others.get("position_bias") is not None:
        raise Unsupported("its attention has a mask or bias of its own")
    if attention_mask and not attention_mask.slides:
        raise Unsupported("it attends in chunks")
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (part.to(dtype) for part in (query, key, value))

    query, key, value, sinks = prefix_tree.gathered(query, key, value, s_aux)
    spec = AttentionSpec(
        heads=query.shape[1],
        key_heads=key.shape[1],
        key_width=key.shape[-1],
        value_width=value.shape[-1],
        dtype=query.dtype,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=attention_mask.size if attention_mask else None,
        softcap=softcap,
        dropout=dropout,
        has_sinks=sinks is not None,
    )
    prefix_tree.specs.append(spec)
    # In the backward pass `squeeze` is a view, where an index would copy the gradient into zeros.
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    output = attend(query, key, value, sinks, prefix_tree, spec)
    return prefix_tree.returned(output[None]).contiguous(), None


def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, spec: AttentionSpec) -> Tensor:
    """From `query`, `key` and `value` [tokens, heads, width], and `sinks` [heads], to [tokens, heads, value width]."""
    window = spec.window if spec.window and spec.window < tree.longest else None
    has_flash = tree.kernel == "varlen" or tree.uses_cpu_kernels
    if not has_flash or why_no_flash(spec, tree.kernel):
        return Blockwise.apply(query, key, value, sinks, tree.plan(blocks, window, spec.heads), spec)

    if key.dtype == torch.float32 and sinks is None:
        # A softmax ignores what all keys have in common. In Pythia that part makes scores of 70,000, whose LSEs are too
        # coarse to merge calls by. In 16 bits the output's own rounding is as coarse.
        key = key - key.detach().mean(0)

    # Both flash kernels need one width for q, k and v. Zero padding changes no score, and is cut off the output.
    width = max(spec.key_width, spec.value_width)
    if tree.kernel == "varlen":
        width += -width % WIDTH_MULTIPLE
    calls = tree.plan(flash_calls, window) if tree.kernel == "varlen" else tree.plan(cpu_calls, window)
    output = Cascade.apply(*(_widened(part, width) for part in (query, key, value)), sinks, calls, spec.scale)
    return output if width == spec.value_width else output[..., : spec.value_width]


def why_no_flash(spec: AttentionSpec, kernel: Kernel) -> str | None:
    """Why such a layer cannot use the flash kernel, which is CUDA's for "varlen" and otherwise the CPU's."""
    if spec.softcap is not None:
        return "the flash kernel has no soft cap"
    if spec.dropout:
        return "it trains with attention dropout"
    if kernel == "varlen" and spec.dtype.itemsize != 2:
        return "the flash kernel needs 16-bit precision"
    if kernel == "varlen" and max(spec.key_width, spec.value_width) > WIDEST_HEAD:
        return f"the flash kernel takes heads of width {WIDEST_HEAD} at most"
    return None


def _widened(part: Tensor, width: int) -> Tensor:
    if part.shape[-1] < width:
        part = F.pad(part, (0, width - part.shape[-1]))
    return part.contiguous()


AttentionInterface.register(TREE_ATTENTION, tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, _describe_mask)
