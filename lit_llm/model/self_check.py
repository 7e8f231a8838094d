"""Chooses at start-up the fastest route that gives a model's own results, and says why a faster one was not taken."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.model import fusing
from lit_llm.model.forward import Route
from lit_llm.model.fusing import FusingChoice, Kernels
from lit_llm.model.kernel_check import compiler_fault
from lit_llm.model.obstacles import (
    attention_dropout,
    blockwise_line,
    configured_spec,
    flash_obstacles,
    known_obstacle,
    plain_path_line,
    unfused_line,
)
from lit_llm.model.probe import Precision, Probe
from lit_llm.model.tree import Kernel

FLASH_NEEDS = "it needs a CUDA device, 16-bit precision, and trainer.deterministic off"

Attention = Literal["auto", "flash", "sdpa", "plain"]


@torch.no_grad()
def choose_route(
    model: PreTrainedModel,
    longest: int,
    precision: Precision = nullcontext,
    device: torch.device | None = None,
    attention: Attention = "auto",
    kernels: Kernels = "auto",
    *,
    with_dropout: bool = True,
) -> Route:
    """The fastest exact route for sequences of up to `longest` tokens, under the run's `precision` context.

    Args:
        device: Where the model computes, if that is not where its weights are kept.
        with_dropout: Whether the run leaves the model's dropout on.
    """
    with _in_eval_mode(model):
        probe = Probe(model, precision, device or model.device)
        choice = fusing.choose(model, kernels, probe.device.type, probe.in_half)
        route = _fastest(probe, longest, attention, choice)
        if route.kernel:
            dropout = attention_dropout(model) if with_dropout else 0.0
            reasons = flash_obstacles(probe.specs(route), route.kernel, dropout)
            if _runs_flash_kernel(route.kernel, probe.device.type):
                route = _noting(route, *map(blockwise_line, reasons))
    require(route.kernel or attention in ("auto", "plain"), f"attention: {attention} cannot serve: {route.reason}")
    if kernels == "liger":
        require(route.fusing, f"kernels: liger cannot be used; set kernels: auto. {' '.join(route.fallbacks[-1:])}")
    return _compiled(route, probe.device) if kernels == "compiled" else route


def expected_route(
    model: PreTrainedModel,
    longest: int,
    device_type: str,
    dtype: torch.dtype,
    attention: Attention = "auto",
    kernels: Kernels = "auto",
    *,
    with_dropout: bool = True,
) -> Route:
    """What `choose_route` gives if nothing fails, but with no `logit_map`. The weights may be on the meta device.

    Args:
        dtype: The dtype that attention computes in.
    """
    in_half = dtype != torch.float32
    if device_type == "cuda" and kernels in ("auto", "liger"):
        choice = fusing.liger_fit(model)
    else:
        choice = fusing.choose(model, kernels, device_type, in_half)
    route = Route(fusing="compiled" if kernels == "compiled" else choice.fusing)
    reason = _obstacle(model, longest, attention, device_type, in_half)
    if reason:
        route = on_plain_path(route, reason)
    else:
        candidates, skipped = _candidates(attention, device_type, in_half)
        route = _noting(replace(route, kernel=candidates[0]), *skipped)
        if _runs_flash_kernel(candidates[0], device_type):
            dropout = attention_dropout(model) if with_dropout else 0.0
            reasons = flash_obstacles([configured_spec(model, dtype)], candidates[0], dropout)
            route = _noting(route, *map(blockwise_line, reasons))
    return _noting(route, *_unfused_lines(choice))


def _fastest(probe: Probe, longest: int, attention: Attention, choice: FusingChoice) -> Route:
    """Whatever goes wrong on a faster path, the plain one is right. Errors of the model itself came up in the probe."""
    route = Route(logit_map=probe.logit_map())
    reason = _obstacle(probe.model, longest, attention, probe.device.type, probe.in_half)
    if route.logit_map and not reason:
        candidates, lines = _candidates(attention, probe.device.type, probe.in_half)
        for kernel in candidates:
            found = _checked(probe, _noting(replace(route, kernel=kernel), *lines), choice)
            if isinstance(found, Route):
                return found
            reason = found
            lines = [blockwise_line(f"with the flash kernel, {reason}")]
    if route.logit_map and reason:
        found = _checked(probe, on_plain_path(route, reason), choice)
        if isinstance(found, Route):
            return found
    own = on_plain_path(Route(), "its logits are not a plain projection of its hidden states")
    found = _checked(probe, own, choice)
    return found if isinstance(found, Route) else own


def _checked(probe: Probe, route: Route, choice: FusingChoice) -> Route | str:
    """`route` with the fused kernels if they pass too, or else without them. If it fails even then, the reason."""
    if choice.fusing:
        fused = replace(route, fusing=choice.fusing)
        fault = probe.fault(fused)
        if not fault:
            return _noting(fused, *_unfused_lines(choice))
        choice = FusingChoice(reason=f"with them, {fault}")
    return probe.fault(route) or _noting(route, *_unfused_lines(choice))


def _compiled(route: Route, device: torch.device) -> Route:
    """What is compiled is the model's own code still. So only the compiler is tried, and on a function of one line."""
    fault = compiler_fault(device)
    return _noting(route, unfused_line(fault)) if fault else replace(route, fusing="compiled")


def _obstacle(
    model: PreTrainedModel, longest: int, attention: Attention, device_type: str, in_half: bool
) -> str | None:
    """Why tree attention is not even tried."""
    if attention == "plain":
        return "model.attention asks for it"
    if attention == "flash" and (device_type != "cuda" or _why_no_flash(in_half)):
        return FLASH_NEEDS
    return known_obstacle(model, longest)


def _candidates(attention: Attention, device_type: str, in_half: bool) -> tuple[list[Kernel], list[str]]:
    """The kernels to try, fastest first, and a line for the user if a GPU has to do without its flash kernel."""
    if attention == "flash":
        return ["varlen"], []
    if attention == "sdpa" or device_type != "cuda":
        return ["sdpa"], []
    reason = _why_no_flash(in_half)
    return (["sdpa"], [blockwise_line(reason)]) if reason else (["varlen", "sdpa"], [])


def _why_no_flash(in_half: bool) -> str | None:
    if not in_half:
        return "the flash kernel needs 16-bit precision"
    if torch.are_deterministic_algorithms_enabled():
        return "trainer.deterministic is on, and the flash kernel's backward pass adds up in no fixed order"
    return None


def _runs_flash_kernel(kernel: Kernel, device_type: str) -> bool:
    """On a GPU, "sdpa" goes block by block in any case."""
    return kernel == "varlen" or device_type == "cpu"


def _unfused_lines(choice: FusingChoice) -> list[str]:
    return [unfused_line(choice.reason, is_partly_fused=choice.fusing is not None)] if choice.reason else []


def on_plain_path(route: Route, reason: str) -> Route:
    return _noting(replace(route, reason=reason), plain_path_line(reason))


def _noting(route: Route, *lines: str) -> Route:
    return replace(route, fallbacks=(*route.fallbacks, *lines))


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
