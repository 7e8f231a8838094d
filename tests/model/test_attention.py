"""Every path of tree attention gives plain attention's outputs and gradients."""

import random

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AttentionMaskInterface, PreTrainedConfig

from lit_llm.batch import Segment
from lit_llm.model.attention import TREE_ATTENTION, tree_attention
from lit_llm.model.kernels import blockwise
from lit_llm.model.tree import Tree
from tests import flash

CPU = torch.device("cpu")
HEADS = 4
WIDTH = 8
SINKS = torch.linspace(-1, 2, HEADS)
OPTIONS = {"plain": {}, "scaled": {"scaling": 0.7}, "soft cap": {"softcap": 0.5}, "sinks": {"s_aux": SINKS}}
SEEDS = pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 2000), marks=pytest.mark.exhaustive)], ids=str
)


def laid_out(lengths, parents):
    segments = []
    for length, parent in zip(lengths, parents, strict=True):
        start = segments[-1].end if segments else 0
        segments.append(Segment(start, start + length, parent))
    return tuple(segments)


def random_tree(seed, longest_segment=6):
    """From forests of lone sequences to chains."""
    draw = random.Random(seed)
    descent = draw.choice([0, 0.3, 0.9])
    parents = []
    path = [-1]
    for number in range(draw.randint(1, 16)):
        if draw.random() >= descent:
            path = path[: draw.randint(1, len(path)) if descent else 1]
        parents.append(path[-1])
        path.append(number)
    return laid_out([draw.randint(1, longest_segment) for _ in parents], parents)


def fan(stem, branches, length):
    return laid_out([stem] + [length] * branches, [-1] + [0] * branches)


def chat(turns, length):
    """As a template that rewrites earlier answers lays it out: each turn forks into its answer and the later turns."""
    parents = [parent for turn in range(turns) for parent in (max(2 * turn - 2, -1), 2 * turn)]
    return laid_out([length] * len(parents), parents)


def inputs(segments, key_heads=2, dtype=torch.float32, widths=(WIDTH, WIDTH), device=CPU):
    """[1, heads, tokens, width], as views of [tokens, heads, width] like a model's."""
    draw = torch.Generator().manual_seed(0)
    key_width, value_width = widths
    shapes = [(HEADS, key_width), (key_heads, key_width), (key_heads, value_width)]
    parts = [torch.randn(1, segments[-1].end, *shape, generator=draw).to(device, dtype) for shape in shapes]
    return [part.transpose(1, 2).requires_grad_() for part in parts]


def dense_mask(segments, window):
    """Each token sees the chain of tokens that leads to it, as far back as the window reaches."""
    chains = []
    for start, end, parent in segments:
        chain = chains[segments[parent].end - 1] if parent >= 0 else []
        for token in range(start, end):
            chain = [token, *chain]
            chains.append(chain)
    mask = torch.zeros(len(chains), len(chains), dtype=torch.bool)
    for query, chain in enumerate(chains):
        mask[query, chain[:window]] = True
    return mask


def by_formula(query, key, value, mask, scaling=None, softcap=None, s_aux=None):
    """From [1, heads, tokens, width], the output [1, tokens, heads, width] and the LSE [1, tokens, heads, 1]."""
    key, value = (part.repeat_interleave(HEADS // part.shape[1], dim=1) for part in (key, value))
    scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    weights = scores.exp() * mask
    total = weights.sum(-1, keepdim=True)
    if s_aux is not None:
        total = total + s_aux.exp()[:, None, None]
    return (weights / total @ value).transpose(1, 2), total.log().transpose(1, 2)


def local(window):
    """What transformers hands a layer with this window as its mask."""
    return AttentionMaskInterface()[TREE_ATTENTION](config=PreTrainedConfig(), local_size=window)


def assert_is_plain_attention(segments, parts, kernel="sdpa", window=None, s_aux=None, reads_output=False, **options):
    """The output and each gradient, against the formula in fp64.

    A flash kernel's backward pass reads the rounded output. With `reads_output`, so does the formula's.
    """
    dtype = parts[0].dtype
    device = parts[0].device
    leaves = [*parts] if s_aux is None else [*parts, s_aux.to(device, copy=True).requires_grad_()]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]

    def sinks(tensors):
        return None if s_aux is None else tensors[3]

    expected, lse = by_formula(*exact[:3], dense_mask(segments, window).to(device), s_aux=sinks(exact), **options)
    tree = Tree(segments, device, kernel)
    output, _ = tree_attention(None, *parts, local(window), s_aux=sinks(leaves), prefix_tree=tree, **options)

    assert output.dtype == dtype
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    found = [output, *torch.autograd.grad(output, leaves, upstream)]
    loss = (upstream * expected).sum()
    if reads_output:
        loss = loss - (upstream * (output - expected).detach() * lse).sum()
    wanted = [expected, *torch.autograd.grad(loss, exact)]
    for one, other in zip(found, wanted, strict=True):
        if dtype == torch.float32:
            torch.testing.assert_close(one, other.float())
        else:  # a few roundings of the largest number, where one wrong pair in the mask would be hundreds in fp16
            rounding = torch.finfo(dtype).eps * max(other.abs().max().item(), 1)
            torch.testing.assert_close(one.double(), other, rtol=0, atol=(2 if reads_output else 4) * rounding)


def shrink_blocks(monkeypatch, queries):
    """So that a small tree takes several."""
    monkeypatch.setattr(blockwise, "_CPU_QUERIES", queries)
    monkeypatch.setattr(blockwise, "_GPU_QUERIES", queries)


@SEEDS
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("sdpa", torch.float32), ("sdpa", torch.float16), ("sdpa", torch.bfloat16), ("varlen", torch.float32)],
    ids=["CPU fp32", "CPU fp16", "CPU bf16", "CUDA's path for fp32"],
)
def test_the_paths_without_cudas_flash_kernel_give_plain_attention_on_random_trees(kernel, dtype, seeds, monkeypatch):
    for seed in seeds:
        draw = random.Random(f"settings {seed}")
        segments = random_tree(seed)
        parts = inputs(segments, draw.choice([1, 2, 4]), dtype)
        window = draw.choice([None, None, 1, 2, 5, 12])
        shrink_blocks(monkeypatch, queries=draw.randint(2, 12))

        assert_is_plain_attention(segments, parts, kernel, window, **OPTIONS[draw.choice(list(OPTIONS))])


@SEEDS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_flash_calls_give_plain_attention_on_random_trees(dtype, seeds):
    for seed in seeds:
        draw = random.Random(f"settings {seed}")
        segments = random_tree(seed)
        widths = draw.choice([(8, 8), (16, 16), (12, 12), (24, 16)])
        parts = inputs(segments, draw.choice([1, 2, 4]), dtype, widths)
        window = draw.choice([None, None, 1, 2, 5, 12])
        options = OPTIONS[draw.choice(["plain", "scaled", "sinks"])]

        with flash.fake_kernels() as calls:
            assert_is_plain_attention(segments, parts, "varlen", window, reads_output=True, **options)

        assert calls


@pytest.mark.parametrize(
    ("segments", "most_calls"),
    [(laid_out([5] * 50, [-1] * 50), 1), (fan(40, 256, 2), 2), (chat(100, 2), 9)],
    ids=["lone sequences", "256 branches", "100 turns"],
)
def test_flash_calls_are_few_and_none_has_a_token_twice(segments, most_calls):
    with flash.fake_kernels() as calls:
        assert_is_plain_attention(segments, inputs(segments, dtype=torch.float16), "varlen")

    assert len(calls) <= most_calls
    assert max(map(max, calls)) <= segments[-1].end


def test_under_a_window_no_flash_call_has_more_than_twice_the_rows_keys():
    segments = fan(100, 64, 2)

    with flash.fake_kernels() as calls:
        assert_is_plain_attention(segments, inputs(segments, dtype=torch.float16), "varlen", window=80)

    assert max(keys for _, keys in calls) <= 2 * segments[-1].end


@pytest.mark.parametrize(
    ("kernel", "window", "options"),
    [("varlen", None, {}), ("varlen", 8, {}), ("sdpa", None, {}), ("sdpa", 8, {}), ("sdpa", None, {"softcap": 5.0})],
)
def test_many_branches_gradients_for_one_key_are_summed_in_fp32(kernel, window, options, monkeypatch):
    shrink_blocks(monkeypatch, queries=2)
    segments = fan(8, 1024, 1)
    query, key, value = (torch.zeros_like(part, requires_grad=True) for part in inputs(segments, 4, torch.bfloat16))
    tree = Tree(segments, CPU, kernel)

    with flash.fake_kernels():
        output, _ = tree_attention(None, query, key, value, local(window), prefix_tree=tree, **options)
        output[:, 8:].sum().backward()

    # Each branch weighs the keys that it sees alike. In bf16 such a sum would stop growing after 256 terms.
    assert value.grad[0, :, 7].float() == pytest.approx(1024 / (window or 9), rel=2**-7)


@pytest.mark.parametrize("stem", [193, 600, 1025])
@pytest.mark.parametrize("window", [None, 150])
def test_long_segments_which_a_cpu_cuts_up_give_the_same(stem, window):
    segments = laid_out([stem, 200, 3], [-1, 0, 0])

    assert_is_plain_attention(segments, inputs(segments), window=window)


@pytest.mark.parametrize("widths", [(12, 8), (8, 12)])
def test_values_may_be_of_another_width_than_keys(widths):
    segments = chat(3, 4)

    assert_is_plain_attention(segments, inputs(segments, widths=widths))


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [(torch.float32, 8, {}), (torch.float16, 8, {"softcap": 0.5}), (torch.float16, 264, {})],
    ids=["fp32", "soft cap", "wide heads"],
)
def test_what_the_flash_kernel_cannot_do_is_kept_from_it(dtype, width, options):
    segments = chat(3, 4)

    with flash.fake_kernels() as calls:
        assert_is_plain_attention(segments, inputs(segments, dtype=dtype, widths=(width, width)), "varlen", **options)

    assert not calls


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}])
def test_dropout_drops_the_same_weights_both_ways_and_scales_the_rest(options):
    query = key = torch.zeros(1, HEADS, 200, WIDTH)
    value = torch.ones_like(key, requires_grad=True)
    tree = Tree(laid_out([1] * 200, [-1] * 200), CPU)
    torch.manual_seed(0)

    output, _ = tree_attention(None, query, key, value, dropout=0.5, prefix_tree=tree, **options)
    torch.rand(1)
    state = torch.get_rng_state()
    output.sum().backward()

    assert output.unique().tolist() == [0, 2]
    assert value.grad.transpose(1, 2).equal(output)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("options", OPTIONS)
def test_cudas_path_reads_no_tensor_and_fits_the_signatures_of_torchs_operators(options, window):
    segments = chat(6, 3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        parts = [torch.empty(1, heads, 36, WIDTH, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
        tree = Tree(segments, CPU, "varlen")

        output, _ = tree_attention(None, *parts, local(window), prefix_tree=tree, **OPTIONS[options])
        gradients = torch.autograd.grad(output.sum(), parts)

    assert output.shape == (1, 36, HEADS, WIDTH)
    assert [gradient.shape for gradient in gradients] == [part.shape for part in parts]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1, 150])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", ["varlen", "sdpa"])
def test_cudas_kernels_give_plain_attention(kernel, dtype, options, window):
    trees = [*(random_tree(seed, longest_segment=200) for seed in range(6)), fan(300, 40, 1), chat(100, 5)]
    for number, segments in enumerate(trees):
        widths = [(64, 64), (128, 128), (256, 256), (20, 12)][number % 4]
        parts = inputs(segments, (1, 2, 4)[number % 3], dtype, widths, torch.device("cuda"))
        scale = {"scaling": 0.1} if options == "scaled" else {}  # as usual for heads this wide

        assert_is_plain_attention(segments, parts, kernel, window, **OPTIONS[options] | scale)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("options", OPTIONS)
def test_cuda_gives_plain_attention_in_fp32(options, window):
    segments = chat(8, 4)
    parts = inputs(segments, device=torch.device("cuda"))

    assert_is_plain_attention(segments, parts, window=window, **OPTIONS[options])


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1000])
def test_a_gpus_peak_memory_stays_within_a_multiple_of_the_inputs(window):
    segments = fan(2000, 256, 16)  # a copy of the stem's keys and values for each branch would be 42 times the inputs
    parts = inputs(segments, dtype=torch.bfloat16, widths=(128, 128), device=torch.device("cuda"))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()

    output, _ = tree_attention(None, *parts, local(window), prefix_tree=Tree(segments, parts[0].device, "varlen"))
    output.sum().backward()

    assert torch.cuda.max_memory_allocated() - before < 16 * sum(part.nbytes for part in parts)


def test_keys_with_a_huge_common_part_get_exact_gradients_in_fp32():
    """Pythia's last layers have such keys."""
    segments = fan(stem=6, branches=3, length=5)
    query, key, value = inputs(segments)
    key = (key * 64).round() / 64  # so that fp32 holds the sum exactly
    expected, _ = by_formula(query, key, value, dense_mask(segments, None))

    output, _ = tree_attention(None, query, key + 2**14, value, prefix_tree=Tree(segments, CPU))

    gradients = [torch.autograd.grad(one.square().sum(), [query, value]) for one in (output, expected)]
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*gradients)
