"""Checks kernels by themselves, on random inputs, where a model's large activations cannot hide an error."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from lit_llm.batch import Segment
from lit_llm.errors import first_line, raise_if_out_of_memory
from lit_llm.model.attention import attend
from lit_llm.model.tree import AttentionSpec, Kernel, Tree

# One sequence by itself, then a tree of three levels.
_SEGMENTS = tuple(Segment(*row) for row in [(0, 5, -1), (5, 8, -1), (8, 10, 1), (10, 19, 2), (19, 21, 2), (21, 24, 1)])
_TOKENS = _SEGMENTS[-1].end
_WINDOW = 8  # in place of a model's own, which these sequences would not fill

# The relative error of an output or a gradient. bf16 rounds to 0.4%, and a wrong key per query costs more than 10%.
_TOLERANCE = 0.03


def attention_mismatch(specs: Iterable[AttentionSpec], kernel: Kernel, device: torch.device) -> str | None:
    """How tree attention differs from its formula for one of these kinds of layers, forward or backward."""
    for spec in specs:
        # A model's own scale may rely on small queries.
        spec = replace(spec, window=spec.window and _WINDOW, scale=spec.key_width**-0.5)
        generator = torch.Generator().manual_seed(0)
        shapes = [
            (spec.heads, spec.key_width),
            (spec.key_heads, spec.key_width),
            (spec.key_heads, spec.value_width),
            (spec.heads, spec.value_width),
        ]
        *inputs, d_output = (torch.randn(_TOKENS, *shape, generator=generator).to(spec.dtype) for shape in shapes)
        sinks = torch.randn(spec.heads, generator=generator) if spec.has_sinks else None

        with torch.enable_grad():
            exact = [part.double().requires_grad_() for part in inputs]
            expected = _formula(exact, sinks, spec)
            query, key, value = (part.to(device).requires_grad_() for part in inputs)
            tree = Tree(_SEGMENTS, device, kernel)
            found = attend(query, key, value, None if sinks is None else sinks.to(device), tree, spec)
        error = _error(found, expected)
        if not error <= _TOLERANCE:
            return f"attention's output is off by {error:.0%}"
        gradients = torch.autograd.grad(found, [query, key, value], d_output.to(device))
        for error in map(_error, gradients, torch.autograd.grad(expected, exact, d_output.double())):
            if not error <= _TOLERANCE:
                return f"attention's gradient is off by {error:.0%}"
    return None


def compiler_error(device: torch.device) -> str | None:
    """Why `torch.compile` cannot make kernels for `device`, as when there is no C++ compiler."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        raise_if_out_of_memory(error)
        return f"torch.compile fails ({first_line(getattr(error, 'inner_exception', error))})"
    return None


def _formula(inputs: list[Tensor], sinks: Tensor | None, spec: AttentionSpec) -> Tensor:
    query, key, value = inputs
    key, value = (part.repeat_interleave(spec.heads // spec.key_heads, dim=1) for part in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key) * spec.scale
    if spec.softcap is not None:
        scores = spec.softcap * (scores / spec.softcap).tanh()
    weights = scores.exp() * _visible(spec.window)
    totals = weights.sum(-1, keepdim=True)
    if sinks is not None:
        totals = totals + sinks.exp()[:, None, None]
    return torch.einsum("hqk,khw->qhw", weights / totals, value)


def _visible(window: int | None) -> Tensor:
    """[queries, keys]."""
    visible = torch.zeros(_TOKENS, _TOKENS, dtype=torch.bool)
    sequences: list[list[int]] = []
    for start, end, parent in _SEGMENTS:
        sequence = [*sequences[parent]] if parent >= 0 else []
        for token in range(start, end):
            sequence.append(token)
            visible[token, sequence[-(window or _TOKENS) :]] = True
        sequences.append(sequence)
    return visible


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()
