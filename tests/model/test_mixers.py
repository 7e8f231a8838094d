"""Prefix trees through recurrent mixers and shared keys, against plain transformers on one sequence at a time."""

import copy
import itertools
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from lit_llm import DPOModule, PreferenceData
from lit_llm.batch import Batch, Segment
from lit_llm.model.code import unwrapped
from lit_llm.model.forward import Forward
from lit_llm.model.kernels.recurrence import DELTA_RULE, tree_scan
from lit_llm.model.scoring import LogitMap
from lit_llm.model.self_check import choose_forward, expected_forward
from lit_llm.model.tree import Tree
from tests import families, plain, tiny
from tests.running import SGD, assert_same_run, fit, rarely

KINDS = {
    "gated delta net": ("Qwen3.5", {}),
    "its Kimi variant": ("Kimi Linear", {}),
    "short convolution": ("LFM2", {}),
    "Mamba-2": ("Nemotron-H", {"time_step_limit": (0.3, 100.0)}),  # with a floor, even padding would move a state
    "shared keys": ("Gemma 4 E2B, E4B", {}),
    "Mamba-2 beside attention": ("Falcon-H1", {}),
    "Mamba-2 alone": ("Mamba-2", {}),
}


@st.composite
def trees(draw):
    """Segments, depth first. Some are shorter than a convolution's window, and some longer than a scan's chunk."""
    segments, path = [], []
    for length in draw(st.lists(st.sampled_from([1, 1, 2, 3, 5, 20, 37, 70]), min_size=1, max_size=7)):
        del path[draw(st.integers(0, len(path))) :]
        start = segments[-1].end if segments else 0
        segments.append(Segment(start, start + length, path[-1] if path else -1))
        path.append(len(segments) - 1)
    return tuple(segments)


ONE_TOKEN_FORKS = tuple(map(Segment, [0, 4, 5, 6, 7, 9], [4, 5, 6, 7, 9, 50], [-1, 0, 1, 1, 0, -1]))


def tokens_through(segments, number):
    start, end, parent = segments[number]
    return [*(tokens_through(segments, parent) if parent >= 0 else []), *range(start, end)]


@cache
def model_of(kind, checkpointing):
    family, changes = KINDS[kind]
    model = families.model(family, **changes).train()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-4, -1)  # a state that lasts, so that a wrong one shows
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    return model


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize(
    ("kind", "checkpointing"),
    [
        (kind, checkpointing) if number < 5 and checkpointing == bool(number % 2) else rarely(kind, checkpointing)
        for number, kind in enumerate(KINDS)
        for checkpointing in (False, True)
    ],
)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(segments=trees())
@example(segments=ONE_TOKEN_FORKS)
def test_a_tree_gives_the_loss_and_gradients_of_one_sequence_at_a_time(kind, checkpointing, segments):
    model = model_of(kind, checkpointing)
    paths = [tokens_through(segments, number) for number in range(len(segments))]
    ids, targets = torch.randint(256, (2, segments[-1].end), generator=torch.Generator().manual_seed(0))
    own_log_probs, positions = [], []
    for path, (start, end, _) in zip(paths, segments, strict=True):
        logits = model(input_ids=ids[path][None], use_cache=False).logits[0, start - end :]
        own_log_probs.append(logits.log_softmax(-1).gather(1, targets[start:end, None]))
        positions += range(len(path))[start - end :]
    expected = loss_and_gradients(model, -torch.cat(own_log_probs).mean())

    zeros = torch.zeros_like(ids)
    batch = Batch(ids, torch.tensor(positions), segments, targets, torch.arange(len(ids)), zeros, zeros, zeros[:1])
    forward = Forward(model, "sdpa", LogitMap(264))
    with forward.patched():
        found = loss_and_gradients(model, -forward.score(batch).log_probs.mean())

    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


def test_dpo_through_a_gated_delta_net_equals_a_plain_loop(pairs):
    expected = families.model("Qwen3-Next")
    loss = plain.dpo_loss(copy.deepcopy(expected))
    module = DPOModule(families.saved("model", "Qwen3-Next"), gradient_checkpointing=True, **SGD)

    curves = fit(module, PreferenceData("pairs.jsonl", global_batch_size=5, shuffle=False))

    assert_same_run(curves, module.model, plain.train(expected, pairs, 5, loss_of=loss), expected)
    assert module.supports_trees


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(segments=trees())
@example(segments=ONE_TOKEN_FORKS)
def test_a_kernel_that_takes_lengths_is_called_once_for_each_depth(segments):
    rule = unwrapped(qwen.torch_chunk_gated_delta_rule)
    calls = []

    def as_fla(query, key, value, g, beta, initial_state, output_final_state, cu_seqlens, **_):
        """flash-linear-attention's contract: one row of sequences, with a state for each."""
        calls.append(cu_seqlens)
        results = []
        for number, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            state = None if initial_state is None else initial_state[number, None]
            parts = (one[:, start:end] for one in (query, key, value, g, beta))
            results.append(rule(*parts, initial_state=state, output_final_state=True))
        outputs, finals = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(finals) if output_final_state else None

    torch.manual_seed(0)
    query, key, value = (0.3 * torch.randn(3, 1, segments[-1].end, 2, 4)).requires_grad_()
    g, beta = -0.1 * torch.rand(1, segments[-1].end, 2), torch.rand(1, segments[-1].end, 2)
    tree = Tree(segments, torch.device("cpu"))
    paths = [tokens_through(segments, number) for number in range(len(segments))]

    found, _ = tree_scan(DELTA_RULE, "fused", as_fla, query, key, value, g=g, beta=beta, prefix_tree=tree)

    alone = [rule(*(one[:, path] for one in (query, key, value, g, beta)))[0] for path in paths]
    expected = torch.cat([one[:, start - end :] for one, (start, end, _) in zip(alone, segments, strict=True)], 1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one.square().sum(), key) for one in (found, expected)))
    assert len(calls) == max(sum(segment.start in path for segment in segments) for path in paths)


def test_a_mixer_of_another_kind_takes_the_plain_path_and_is_named():
    (line,) = choose_forward(tiny.model("jamba"), 100, kernels="plain").fallbacks

    assert "one sequence at a time" in line and "JambaMambaMixer" in line


@pytest.mark.parametrize(("family", "extra"), [("Qwen3-Next", ".[fla]"), ("Bamba", ".[mamba]")])
def test_a_plan_for_a_gpu_names_the_extra_that_is_missing(family, extra, monkeypatch):
    monkeypatch.setattr("lit_llm.model.mixers.is_installed", lambda scan: False)

    forward = expected_forward(families.model(family), 100, "cuda", torch.bfloat16, kernels="plain")

    (line,) = forward.fallbacks
    assert forward.supports_trees and extra in line


def test_outside_training_the_model_generates_as_it_did():
    model = tiny.model("bamba").eval()
    forward = choose_forward(model, 100)
    with forward.patched():
        pass
    model.save_pretrained("model")
    prompt = torch.arange(5)[None]

    expected = AutoModelForCausalLM.from_pretrained("model").generate(prompt, max_new_tokens=4)

    assert forward.supports_trees and model.generate(prompt, max_new_tokens=4).equal(expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "package"), [("Qwen3-Next", "fla"), ("Bamba", "mamba_ssm")])
def test_the_fused_scans_pass_the_self_check(family, package):
    pytest.importorskip(package)

    forward = choose_forward(families.model(family).to("cuda", torch.bfloat16), 100)

    assert forward.supports_trees and forward.scans == "fused"
