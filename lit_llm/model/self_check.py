"""Chooses at start-up the fastest route that gives a model's own results, and says why a faster one was not taken."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import torch
from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.model.dropout import in_eval_mode
from lit_llm.model.fallbacks import (
    attention_dropout,
    blockwise_line,
    configured_spec,
    flash_obstacles,
    known_obstacle,
    plain_path_line,
    unfused_line,
)
from lit_llm.model.forward import Forward
from lit_llm.model.kernel_check import compiler_fault
from lit_llm.model.kernels import fusing
from lit_llm.model.kernels.fusing import FusingChoice, Kernels
from lit_llm.model.probe import Precision, Probe
from lit_llm.model.tree import Kernel

FLASH_NEEDS = "it needs a CUDA device, 16-bit precision, and trainer.deterministic off"

Attention = Literal["auto", "flash", "sdpa", "plain"]


@torch.no_grad()
def choose_forward(
    model: PreTrainedModel,
    longest: int,
    precision: Precision = nullcontext,
    device: torch.device | None = None,
    attention: Attention = "auto",
    kernels: Kernels = "auto",
    *,
    with_dropout: bool = True,
) -> Forward:
    """The fastest exact route for sequences of up to `longest` tokens, under the run's `precision` context.

    Args:
        device: Where the model computes, if that is not where its weights are kept.
        with_dropout: Whether the run leaves the model's dropout on.
    """
    with in_eval_mode(model):
        probe = Probe(model, precision, device or model.device)
        choice = fusing.choose(model, kernels, probe.device.type, probe.in_half)
        forward = _fastest(probe, longest, attention, choice)
        if forward.kernel:
            dropout = attention_dropout(model) if with_dropout else 0.0
            reasons = flash_obstacles(probe.specs(forward), forward.kernel, dropout)
            if _runs_flash_kernel(forward.kernel, probe.device.type):
                forward = _noting(forward, *map(blockwise_line, reasons))
    require(forward.kernel or attention in ("auto", "plain"), f"attention: {attention} cannot serve: {forward.reason}")
    if kernels == "liger":
        require(forward.fusing, f"kernels: liger cannot be used; set kernels: auto. {' '.join(forward.fallbacks[-1:])}")
    forward = replace(forward, with_dropout=with_dropout)
    return _compiled(forward, probe.device) if kernels == "compiled" else forward


def expected_forward(
    model: PreTrainedModel,
    longest: int,
    device_type: str,
    dtype: torch.dtype,
    attention: Attention = "auto",
    kernels: Kernels = "auto",
    *,
    with_dropout: bool = True,
) -> Forward:
    """What `choose_forward` gives if nothing fails, but with no `logit_map`. The weights may be on the meta device.

    Args:
        dtype: The dtype that attention computes in.
    """
    in_half = dtype != torch.float32
    if device_type == "cuda" and kernels in ("auto", "liger"):
        choice = fusing.liger_fit(model)
    else:
        choice = fusing.choose(model, kernels, device_type, in_half)
    forward = Forward(model, fusing="compiled" if kernels == "compiled" else choice.fusing)
    reason = _obstacle(model, longest, attention, device_type, in_half)
    if reason:
        forward = on_plain_path(forward, reason)
    else:
        candidates, skipped = _candidates(attention, device_type, in_half)
        forward = _noting(replace(forward, kernel=candidates[0]), *skipped)
        if _runs_flash_kernel(candidates[0], device_type):
            dropout = attention_dropout(model) if with_dropout else 0.0
            reasons = flash_obstacles([configured_spec(model, dtype)], candidates[0], dropout)
            forward = _noting(forward, *map(blockwise_line, reasons))
    return _noting(forward, *_unfused_lines(choice))


def _fastest(probe: Probe, longest: int, attention: Attention, choice: FusingChoice) -> Forward:
    """Whatever goes wrong on a faster path, the plain one is right. Errors of the model itself came up in the probe."""
    forward = Forward(probe.model, logit_map=probe.logit_map())
    reason = _obstacle(probe.model, longest, attention, probe.device.type, probe.in_half)
    if forward.logit_map and not reason:
        candidates, lines = _candidates(attention, probe.device.type, probe.in_half)
        for kernel in candidates:
            found = _checked(probe, _noting(replace(forward, kernel=kernel), *lines), choice)
            if isinstance(found, Forward):
                return found
            reason = found
            lines = [blockwise_line(f"with the flash kernel, {reason}")]
    if forward.logit_map and reason:
        found = _checked(probe, on_plain_path(forward, reason), choice)
        if isinstance(found, Forward):
            return found
    own = on_plain_path(Forward(probe.model), "its logits are not a plain projection of its hidden states")
    found = _checked(probe, own, choice)
    return found if isinstance(found, Forward) else own


def _checked(probe: Probe, forward: Forward, choice: FusingChoice) -> Forward | str:
    """`forward` with the fused kernels if they pass too, or else without them. If it fails even then, the reason."""
    if choice.fusing:
        fused = replace(forward, fusing=choice.fusing)
        fault = probe.fault(fused)
        if not fault:
            return _noting(fused, *_unfused_lines(choice))
        choice = FusingChoice(reason=f"with them, {fault}")
    return probe.fault(forward) or _noting(forward, *_unfused_lines(choice))


def _compiled(forward: Forward, device: torch.device) -> Forward:
    """What is compiled is the model's own code still. So only the compiler is tried, and on a function of one line."""
    fault = compiler_fault(device)
    return _noting(forward, unfused_line(fault)) if fault else replace(forward, fusing="compiled")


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


def on_plain_path(forward: Forward, reason: str) -> Forward:
    return _noting(replace(forward, reason=reason), plain_path_line(reason))


def _noting(forward: Forward, *lines: str) -> Forward:
    return replace(forward, fallbacks=(*forward.fallbacks, *lines))
