"""CPU fakes of aten's variable-length flash operators. Nothing here comes from lit_llm.

They refuse what CUDA's kernels refuse (`mha_varlen_fwd` and `mha_varlen_bwd` in torch's flash_api.cpp), and also what
those would misread with no error. They round only their results, as the kernels do.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.library import _scoped_library


def _check(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p):
    assert query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type"
    assert key.dtype == value.dtype == query.dtype
    assert query.ndim == key.ndim == 3
    assert key.shape == value.shape
    assert query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256
    assert query.shape[2] % 8 == 0
    for part in (query, key, value):
        _check_layout(part)
    assert len(cu_seqlens_q) == len(cu_seqlens_k) > 1
    for bounds, tokens, most in ((cu_seqlens_q, len(query), max_q), (cu_seqlens_k, len(key), max_k)):
        assert bounds.dtype == torch.int32
        assert bounds.is_contiguous()
        assert bounds[0] == 0
        assert bounds[-1] == tokens, "results for the other tokens are left uninitialised"
        assert bounds.diff().min() > 0, "a query with no keys gets an LSE of +inf"
        assert bounds.diff().max() <= most, "the kernel is launched for no more tokens than this"
    assert max_q > 1, "the path for decoding gives the LSE in another layout"
    assert dropout_p == 0


def _check_layout(part):
    assert part.stride(2) == 1
    assert part.stride(0) % 8 == part.stride(1) % 8 == part.storage_offset() % 8 == 0, "it loads 16 bytes at a time"


def _sequences(query, key, cu_seqlens_q, cu_seqlens_k, is_causal, scale, left, right):
    """For each sequence: its queries, its keys, and its masked scores [heads, queries, keys]."""
    right = 0 if is_causal else right
    for query_bounds, key_bounds in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        queries = slice(*query_bounds)
        keys = slice(*key_bounds)
        scores = torch.einsum("qhw,khw->hqk", query[queries], key[keys]) * scale
        # The last query is aligned with the last key.
        ahead = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]
        if right is not None and right >= 0:
            scores = scores.masked_fill(ahead > right, -torch.inf)
        if left is not None and left >= 0:
            scores = scores.masked_fill(ahead < -left, -torch.inf)
        yield queries, keys, scores


def _for_each_head(tensors, heads):
    return [tensor.double().repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in tensors]


def forward(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, is_causal, return_debug_mask,
    *, scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p)
    assert not return_debug_mask
    tokens, heads, _ = query.shape
    q, k, v = _for_each_head((query, key, value), heads)
    output = torch.empty_like(query)
    lse = torch.empty(heads, tokens, dtype=torch.float32)
    masking = is_causal, scale, window_size_left, window_size_right
    for queries, keys, scores in _sequences(q, k, cu_seqlens_q, cu_seqlens_k, *masking):
        output[queries] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), v[keys])
        lse[:, queries] = scores.logsumexp(-1)
    return output, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), query.new_empty(0)


def backward(
    d_output, query, key, value, output, lse, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, is_causal,
    rng_state, unused, *, scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    """Like the kernel, this takes the softmax's denominator from `lse`, and the gradient's mean from `output`."""
    _check(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p)
    tokens, heads, _ = query.shape
    assert d_output.shape == output.shape == query.shape
    assert d_output.dtype == output.dtype == query.dtype
    assert lse.dtype == torch.float32
    assert lse.shape == (heads, tokens)
    assert lse.is_contiguous(), "the kernel ignores its strides"
    assert rng_state.dtype == unused.dtype == torch.uint64

    q, k, v, o, d_o = _for_each_head((query, key, value, output, d_output), heads)
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    masking = is_causal, scale, window_size_left, window_size_right
    for queries, keys, scores in _sequences(q, k, cu_seqlens_q, cu_seqlens_k, *masking):
        weights = (scores - lse[:, queries, None]).exp()
        d_weights = torch.einsum("qhw,khw->hqk", d_o[queries], v[keys])
        mean = torch.einsum("qhw,qhw->hq", d_o[queries], o[queries])
        d_scores = weights * (d_weights - mean[..., None]) * scale
        d_q[queries] = torch.einsum("hqk,khw->qhw", d_scores, k[keys])
        d_k[keys] = torch.einsum("hqk,qhw->khw", d_scores, q[queries])
        d_v[keys] = torch.einsum("hqk,qhw->khw", weights, d_o[queries])
    d_key, d_value = (part.to(key.dtype).unflatten(1, (key.shape[1], -1)).sum(2) for part in (d_k, d_v))
    return d_q.to(query.dtype), d_key, d_value


@contextmanager
def fake_kernels(forward=forward, backward=backward):
    """Context in which the operators take CPU tensors. Gives a list of each forward call's (queries, keys)."""
    calls = []

    def counted(query, key, *arguments, **options):
        calls.append((len(query), len(key)))
        return forward(query, key, *arguments, **options)

    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", counted, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
