"""Decides at start-up whether the fast path gives a model's own log-probs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import product
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch, Segment
from lit_llm.errors import UserError, first_line, require
from lit_llm.model.attention import TREE_ATTENTION, Unsupported
from lit_llm.model.fusing import Fusing, replacements
from lit_llm.model.layers import weights_outside
from lit_llm.model.route import Route
from lit_llm.model.scoring import LogitMap, from_logits
from lit_llm.model.tree import Kernel

# One sequence by itself, then a stem with two branches: no later token's place in the row is its position.
_SEGMENTS = (Segment(0, 7, -1), Segment(7, 12, -1), Segment(12, 16, 1), Segment(16, 22, 1))
_SEQUENCES = (list(range(7)), list(range(7, 16)), [*range(7, 12), *range(16, 22)])

# The mean error of a log-prob that rounding explains, as a share of the largest logit.
_FP32_ERROR, _HALF_ERROR = 1e-5, 5e-3
FLASH_NEEDS = "it needs a CUDA device, 16-bit precision, and trainer.deterministic off"

Attention = Literal["auto", "flash", "sdpa", "plain"]
Kernels = Literal["auto", "liger", "plain", "compiled"]
Precision = Callable[[], AbstractContextManager]


@torch.no_grad()
def choose_route(
    model: PreTrainedModel,
    longest: int,
    precision: Precision = nullcontext,
    device: torch.device | None = None,
    attention: Attention = "auto",
    kernels: Kernels = "auto",
) -> Route:
    """The fastest exact route for sequences of up to `longest` tokens, under the run's `precision` context.

    `device` is where the model computes, if that is not where its weights are kept.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        route = _choose(_Probe(model, precision, device or model.device), longest, attention, kernels)
        require(route.kernel or attention in ("auto", "plain"), f"attention: {attention} cannot serve: {route.reason}")
        # What is compiled is the model's own code still, and a check would compile it once more.
        return replace(route, fusing="compiled") if kernels == "compiled" else route
    finally:
        for module, training in modes:
            module.training = training


def _choose(probe: "_Probe", longest: int, attention: Attention, kernels: Kernels) -> Route:
    """Whatever goes wrong on the fast path, the plain one is right; errors of the model itself came up in the probe."""
    reason = "model.attention asks for it" if attention == "plain" else _known_obstacle(probe.model, longest)
    # The flash kernel's backward pass adds up in no fixed order.
    has_flash = probe.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    choices: list[Kernel] = ["varlen", "sdpa"] if has_flash and attention != "sdpa" else ["sdpa"]
    if attention == "flash":
        choices = ["varlen"]
        reason = reason or (None if has_flash and probe.in_half else FLASH_NEEDS)
    try:
        plain = Route(logit_map=probe.logit_map())
    except Exception:
        plain = Route()

    fusings = _fusings(probe, kernels)
    for kernel, fusing in product([] if reason or not plain.logit_map else choices, fusings):
        if not (reason := probe.fault(fast := replace(plain, kernel=kernel, fusing=fusing))):
            return fast
    if not plain.logit_map or probe.fault(plain):
        plain, reason = Route(), "its logits are not a plain projection of its hidden states"
    for fusing in fusings:
        if not (fault := fusing and probe.fault(replace(plain, fusing=fusing))):
            return replace(plain, reason=reason, fusing=fusing)
    raise UserError(f"kernels: liger cannot serve: {fault}")


def _fusings(probe: "_Probe", kernels: Kernels) -> list[Fusing | None]:
    """Those to try, in order."""
    if kernels == "liger":
        require(replacements(probe.model, "liger"), "kernels: liger cannot serve: the model has no part like Llama's")
        return ["liger"]
    suits_host = kernels == "auto" and probe.device.type == "cpu" and not probe.in_half
    return ["host", None] if suits_host and replacements(probe.model, "host") else [None]


def _known_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """What rules packing out, though a short probe might not show it."""
    config = model.config.get_text_config()
    if getattr(model, "_is_stateful", False) or any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it has recurrent or convolutional layers"
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has layers of type {', '.join(sorted(kinds))}"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature depends on a token's place in the row"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [one for one in rope.values() if isinstance(one, dict)] or [rope]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            limit = min(config.max_position_embeddings, settings.get("original_max_position_embeddings", longest))
            if longest > limit:
                return f"beyond {limit:,} tokens its rotary scaling depends on the longest sequence in a row"
    return None


class _Probe:
    """A few random sequences, and the log-probs that the model's own forward pass gives them."""

    def __init__(self, model: PreTrainedModel, precision: Precision, device: torch.device) -> None:
        self.model, self.device = model, device
        vocabulary = min(model.config.get_text_config().vocab_size, 1000)
        draw = torch.Generator().manual_seed(0)
        self.ids = torch.randint(vocabulary, (_SEGMENTS[-1].end,), generator=draw).to(device)
        self.places = torch.tensor([place for sequence in _SEQUENCES for place in sequence], device=device)
        self.targets = torch.randint(vocabulary, self.places.shape, generator=draw).to(device)

        # fp32 shows the smallest faults, but only the run's own precision reaches the kernels that it will use.
        with precision():
            autocasts = torch.is_autocast_enabled(device.type)
        in_fp32 = all(weight.dtype == torch.float32 for weight in weights_outside(model))
        precisions: list[Precision] = [nullcontext, precision] if autocasts and in_fp32 else [precision]
        self.precision, self.in_half = precision, autocasts or not in_fp32
        self.expected = [(context, *self._own_scores(context)) for context in precisions]

    def _own_scores(self, precision: Precision) -> tuple[Tensor, float]:
        # One call reads the weights once. The padding comes last, where no token of a causal model sees it.
        padded = self.ids[nn.utils.rnn.pad_sequence(list(map(torch.tensor, _SEQUENCES)), batch_first=True)]
        with precision():
            whole = self.model(input_ids=padded, use_cache=False).logits
            rows = [row[: len(places)] for row, places in zip(whole, _SEQUENCES, strict=True)]
            autocasts = torch.is_autocast_enabled(self.device.type)
        rounds = autocasts or self.model.dtype != torch.float32 or torch.get_float32_matmul_precision() != "highest"
        logits = torch.cat(rows).float()
        tolerance = (_HALF_ERROR if rounds else _FP32_ERROR) * max(logits.abs().max().item(), 1.0)
        sees_ahead = (rows[1][:5] - rows[2][:5]).abs().mean() > tolerance  # those two begin with the same five tokens
        require(not sees_ahead, "the model attends to later tokens, and would see its targets; try is_decoder: true")
        return from_logits(logits, self.targets).log_probs, tolerance

    def logit_map(self) -> LogitMap:
        """Find the scale and soft cap from what the model makes of a tiny and a huge output of its head."""
        tiny, huge = 2.0**-10, 2.0**40

        def substitute(head: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return torch.tensor([[[tiny], [huge]]], device=output.device).repeat(1, 1, output.shape[-1])

        with self.precision(), self.model.get_output_embeddings().register_forward_hook(substitute):
            logits = self.model(input_ids=self.ids[None, :2], use_cache=False).logits[0]
        small, large = logits[:, 0].tolist()
        scale = 1.0 if abs(small / tiny - 1) < 1e-6 else small / tiny
        return LogitMap(logits.shape[-1], scale, cap=large if large < scale * huge / 2 else None)

    def fault(self, route: Route) -> str | None:
        """Why `route` does not give those log-probs, if it does not."""
        batch = self._tree() if route.kernel else self._rows()
        for precision, expected, tolerance in self.expected:
            try:
                with precision(), route.engaged(self.model):
                    if route.kernel and self.model.config._attn_implementation != TREE_ATTENTION:
                        return "its attention cannot be exchanged"
                    error = (route.score(self.model, batch).log_probs - expected).abs().mean().item()
            except Unsupported as obstacle:
                return str(obstacle)
            except Exception as failure:
                return f"it fails{' on packed sequences' * route.takes_trees} ({first_line(failure)})"
            if not error <= tolerance:
                return f"{'packed sequences' if route.kernel else 'they'} change its log-probs by {error:.1e}"
        return None

    def _tree(self) -> Batch:
        positions = torch.empty_like(self.ids).scatter_(0, self.places, self._positions())
        return self._batch(self.ids, positions, _SEGMENTS, self.places)

    def _rows(self) -> Batch:
        ends = torch.tensor([len(sequence) for sequence in _SEQUENCES]).cumsum(0).tolist()
        segments = tuple(Segment(start, end, -1) for start, end in zip([0, *ends], ends, strict=False))
        predictors = torch.arange(len(self.places), device=self.ids.device)
        return self._batch(self.ids[self.places], self._positions(), segments, predictors)

    def _positions(self) -> Tensor:
        return torch.cat([torch.arange(len(sequence)) for sequence in _SEQUENCES]).to(self.ids.device)

    def _batch(self, ids: Tensor, positions: Tensor, segments: tuple[Segment, ...], predictors: Tensor) -> Batch:
        zeros = torch.zeros_like(self.targets)
        return Batch(ids, positions, segments, self.targets, predictors, owners=zeros, sides=zeros, indices=zeros[:1])
