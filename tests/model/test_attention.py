import random
from itertools import pairwise

import pytest
import torch
from transformers import AttentionMaskInterface, PreTrainedConfig

from lit_llm.batch import Segment
from lit_llm.model.attention import TREE_ATTENTION, Tree, tree_attention

CPU = torch.device("cpu")
HEADS, WIDTH = 4, 8


def random_tree(seed, shared=True):
    draw, segments, path = random.Random(seed), [], [-1]
    for number in range(draw.randint(1, 8)):
        path = path[: draw.randint(1, len(path)) if shared else 1]
        start = segments[-1].end if segments else 0
        segments.append(Segment(start, start + draw.randint(1, 6), path[-1]))
        path.append(number)
    return tuple(segments)


def inputs(segments, key_heads=2, dtype=torch.float32):
    draw = torch.Generator().manual_seed(0)
    shapes = [(1, heads, segments[-1].end, WIDTH) for heads in (HEADS, key_heads, key_heads)]
    return [torch.randn(shape, generator=draw).to(dtype).requires_grad_() for shape in shapes]


def dense_mask(segments, window):
    """Each token sees the chain of tokens that leads to it, as far back as the window reaches."""
    previous = {
        place: place - 1 if place > start else segments[parent].end - 1 if parent >= 0 else None
        for start, end, parent in segments
        for place in range(start, end)
    }
    mask = torch.zeros(len(previous), len(previous), dtype=torch.bool)
    for query in previous:
        chain = [query]
        while previous[chain[-1]] is not None:
            chain.append(previous[chain[-1]])
        mask[query, chain[:window]] = True
    return mask


def attend(query, key, value, mask, scaling=WIDTH**-0.5, softcap=None, s_aux=None):
    """[heads, tokens, width] to [tokens, heads, width], by the formula and in fp64."""
    key, value = (part.double().repeat_interleave(len(query) // len(part), 0) for part in (key, value))
    scores = query.double() @ key.mT * scaling
    weights = (scores if softcap is None else softcap * (scores / softcap).tanh()).exp() * mask
    total = weights.sum(-1, keepdim=True) + (0 if s_aux is None else s_aux.double().exp()[:, None, None])
    return (weights / total @ value).transpose(0, 1)


def local(window):
    """What transformers hands a layer with this window as its mask."""
    return AttentionMaskInterface()[TREE_ATTENTION](config=PreTrainedConfig(), local_size=window)


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize(
    "options",
    [{}, {"scaling": 0.7}, {"softcap": 0.5}, {"s_aux": torch.linspace(-1, 2, HEADS).requires_grad_()}],
    ids=["plain", "scaled", "soft cap", "sinks"],
)
def test_outputs_and_gradients_equal_those_of_a_dense_mask(options, window):
    for seed in range(9):
        segments = random_tree(seed)
        parts = inputs(segments, key_heads=(1, 2, 4)[seed % 3])
        expected = attend(*(part[0] for part in parts), dense_mask(segments, window), **options)[None].float()

        output, _ = tree_attention(None, *parts, local(window), prefix_tree=Tree(segments, CPU), **options)

        torch.testing.assert_close(output, expected)
        leaves, upstream = parts + [one for one in options.values() if torch.is_tensor(one)], expected.detach().cos()
        torch.testing.assert_close(*(torch.autograd.grad(one, leaves, upstream) for one in (output, expected)))


@pytest.mark.parametrize("stem", [193, 600, 1025])
def test_long_segments_which_a_cpu_takes_in_runs_give_the_same(stem):
    segments = (Segment(0, stem, -1), Segment(stem, stem + 200, 0), Segment(stem + 200, stem + 203, 0))
    parts = inputs(segments)
    mask = torch.ones(stem + 203, stem + 203, dtype=torch.bool).tril()
    mask[-3:, stem:-3] = False
    expected = attend(*(part[0] for part in parts), mask)[None].float()

    output, _ = tree_attention(None, *parts, prefix_tree=Tree(segments, CPU))

    torch.testing.assert_close(output, expected)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(*(torch.autograd.grad(one, parts, upstream) for one in (output, expected)))


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}])
def test_dropout_drops_weights_and_scales_the_rest(options):
    query = key = torch.zeros(1, HEADS, 200, WIDTH)
    tree = Tree(tuple(Segment(place, place + 1, -1) for place in range(200)), CPU)
    torch.manual_seed(0)

    output, _ = tree_attention(None, query, key, torch.ones_like(key), dropout=0.5, prefix_tree=tree, **options)

    assert output.unique().tolist() == [0, 2]


def flash_stand_in(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, enable_gqa
):
    """What the flash kernel is documented to do. It aligns each sequence's last query with its last key."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and enable_gqa
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
    (left, right), outputs = window_size, []
    for queries, keys in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        ahead = torch.arange(len(k)) - (torch.arange(len(q)) + len(k) - len(q))[:, None]
        mask = ((ahead <= right) | (right < 0)) & ((ahead >= -left) | (left < 0))
        outputs.append(attend(*(part.transpose(0, 1) for part in (q, k, v)), mask, scale))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize("shared", [True, False])
def test_the_flash_kernel_is_given_the_keys_and_bounds_of_the_dense_mask(shared, window, monkeypatch):
    monkeypatch.setattr("lit_llm.model.attention.varlen_attn", flash_stand_in)
    for seed in range(9):
        segments = random_tree(seed, shared)
        parts = inputs(segments, dtype=torch.bfloat16)

        output, _ = tree_attention(None, *parts, local(window), prefix_tree=Tree(segments, CPU, "varlen"))

        # Only the stand-in answers in fp64, so this also shows that it was asked.
        torch.testing.assert_close(output[0], attend(*(part[0] for part in parts), dense_mask(segments, window)))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"softcap": 0.5}),
        (torch.bfloat16, {"s_aux": torch.ones(HEADS)}),
        (torch.bfloat16, {"dropout": 0.1}),
    ],
)
def test_what_the_flash_kernel_cannot_do_is_kept_from_it(dtype, options, monkeypatch):
    monkeypatch.setattr("lit_llm.model.attention.varlen_attn", lambda *_, **__: pytest.fail("the kernel was called"))
    segments = random_tree(0)

    output, _ = tree_attention(
        None, *inputs(segments, dtype=dtype), prefix_tree=Tree(segments, CPU, "varlen"), **options
    )

    assert output.dtype == dtype
