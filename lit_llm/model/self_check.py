"""Chooses at start-up the fastest forward pass that gives a model's own results, and says why no faster one does."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import torch
from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.model.attention import why_no_flash
from lit_llm.model.dropout import in_eval_mode
from lit_llm.model.fallbacks import (
    attention_dropout,
    blockwise_line,
    configured_specs,
    plain_path_line,
    slow_scan_line,
    unfused_line,
    why_no_tree_attention,
)
from lit_llm.model.forward import Forward
from lit_llm.model.kernel_check import compiler_error
from lit_llm.model.kernels import fusing
from lit_llm.model.kernels.fusing import FusingChoice, Kernels
from lit_llm.model.mixers import missing_kernels
from lit_llm.model.probe import Precision, Probe
from lit_llm.model.tree import AttentionSpec, Kernel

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
    """The fastest exact forward pass for sequences of up to `longest` tokens, under the run's `precision` context.

    Args:
        device: Where the model computes, if that is not where its weights are kept.
        with_dropout: Whether the run leaves the model's dropout on.
    """
    with in_eval_mode(model):
        probe = Probe(model, precision, device or model.device)
        choice = fusing.choose(model, kernels, probe.device.type, probe.in_half)
        forward = replace(_fastest(probe, longest, attention, choice), with_dropout=with_dropout)
        if forward.kernel:
            forward = _noting_blockwise_layers(forward, probe.specs(forward), probe.device.type)
    require_as_asked(forward, attention, kernels)
    return _compiled(forward, probe.device) if kernels == "compiled" else forward


def require_as_asked(forward: Forward, attention: Attention, kernels: Kernels) -> None:
    """A kernel that the settings name is never replaced by another."""
    if attention not in ("auto", "plain"):
        require(forward.kernel, f"attention: {attention} is not supported: {forward.reason}")
    if kernels == "liger":
        require(forward.fusing, f"kernels: liger cannot be used; set kernels: auto. {' '.join(forward.fallbacks[-1:])}")


def expected_forward(
    model: PreTrainedModel,
    longest: int,
    device_type: str,
    dtype: torch.dtype,
    attention: Attention = "auto",
    kernels: Kernels = "auto",
    *,
    with_dropout: bool = True,
    deterministic: bool = False,
) -> Forward:
    """What `choose_forward` gives if nothing fails, but with no `logit_map`. The weights may be on the meta device.

    Args:
        dtype: The dtype that attention computes in.
        deterministic: Whether the Trainer will switch deterministic algorithms on.
    """
    in_half = dtype != torch.float32
    if device_type == "cuda" and kernels in ("auto", "liger"):
        choice = fusing.liger_fit(model)
    else:
        choice = fusing.choose(model, kernels, device_type, in_half)
    forward = Forward(model, fusing="compiled" if kernels == "compiled" else choice.fusing, with_dropout=with_dropout)
    candidates, lines = _attention_kernels(attention, device_type, in_half, deterministic)
    reason = _why_plain(model, longest, attention, candidates)
    if reason:
        forward = on_plain_path(forward, reason)
    else:
        forward = _noting(replace(forward, kernel=candidates[0]), *lines)
        forward = _with_scans(forward, device_type, is_elsewhere=not torch.cuda.is_available())
        forward = _noting_blockwise_layers(forward, configured_specs(model, dtype), device_type)
    return _noting(forward, *_unfused_lines(choice))


def _fastest(probe: Probe, longest: int, attention: Attention, choice: FusingChoice) -> Forward:
    """If every faster path fails, the plain path is right. Errors of the model itself were raised by the probe."""
    forward = Forward(probe.model, logit_map=probe.logit_map())
    candidates, lines = _attention_kernels(attention, probe.device.type, probe.in_half)
    reason = _why_plain(probe.model, longest, attention, candidates)
    if forward.logit_map and not reason:
        for kernel in candidates:
            on_trees = _with_scans(_noting(replace(forward, kernel=kernel), *lines), probe.device.type)
            found = _checked(probe, on_trees, choice)
            if isinstance(found, Forward):
                return found
            reason = found
            lines = [blockwise_line(f"with the flash kernel, {reason}")]
    if forward.logit_map and reason:
        found = _checked(probe, on_plain_path(forward, reason), choice)
        if isinstance(found, Forward):
            return found
    plain = on_plain_path(Forward(probe.model), "its logits are not a plain projection of its hidden states")
    found = _checked(probe, plain, choice)
    return found if isinstance(found, Forward) else plain


def _checked(probe: Probe, forward: Forward, choice: FusingChoice) -> Forward | str:
    """`forward` with the fused kernels if they pass too, or else without them. If it fails even then, the reason."""
    if choice.fusing:
        fused = replace(forward, fusing=choice.fusing)
        mismatch = probe.mismatch(fused)
        if not mismatch:
            return _noting(fused, *_unfused_lines(choice))
        choice = FusingChoice(reason=f"with them, {mismatch}")
    return probe.mismatch(forward) or _noting(forward, *_unfused_lines(choice))


def _with_scans(forward: Forward, device_type: str, is_elsewhere: bool = False) -> Forward:
    """On CUDA, recurrent layers take fused kernels. A plan for a GPU that `is_elsewhere` counts on having them."""
    if device_type != "cuda":
        return forward
    missing = missing_kernels(forward.model)
    forward = _noting(forward, *(slow_scan_line(scan, is_assumed=is_elsewhere) for scan in missing))
    return forward if missing and not is_elsewhere else replace(forward, scans="fused")


def _compiled(forward: Forward, device: torch.device) -> Forward:
    """Compiled code is still the model's own. So only the compiler is tested, on a function of one line."""
    error = compiler_error(device)
    return _noting(forward, unfused_line(error)) if error else replace(forward, fusing="compiled")


def _why_plain(model: PreTrainedModel, longest: int, attention: Attention, candidates: list[Kernel]) -> str | None:
    """Why tree attention is not even tried."""
    if attention == "plain":
        return "model.attention asks for it"
    if attention == "flash" and "varlen" not in candidates:
        return FLASH_NEEDS
    return why_no_tree_attention(model, longest)


def _attention_kernels(
    attention: Attention, device_type: str, in_half: bool, deterministic: bool = False
) -> tuple[list[Kernel], list[str]]:
    """The kernels to try, fastest first, and a line for the user if a GPU cannot use its flash kernel."""
    if attention == "sdpa" or device_type != "cuda":
        return ["sdpa"], []
    if not in_half:
        return ["sdpa"], [blockwise_line("the flash kernel needs 16-bit precision")]
    if deterministic or torch.are_deterministic_algorithms_enabled():
        reason = "trainer.deterministic is on, and the flash kernel's backward pass adds up in no fixed order"
        return ["sdpa"], [blockwise_line(reason)]
    return ["varlen"] if attention == "flash" else ["varlen", "sdpa"], []


def _noting_blockwise_layers(forward: Forward, specs: list[AttentionSpec], device_type: str) -> Forward:
    """Add a line for each reason why a layer cannot use the flash kernel. On a GPU, "sdpa" never uses that kernel."""
    if forward.kernel is None or (forward.kernel != "varlen" and device_type != "cpu"):
        return forward
    dropout = attention_dropout(forward.model) if forward.with_dropout else 0.0
    reasons = dict.fromkeys(why_no_flash(replace(spec, dropout=dropout), forward.kernel) for spec in specs)
    return _noting(forward, *(blockwise_line(reason) for reason in reasons if reason))


def _unfused_lines(choice: FusingChoice) -> list[str]:
    return [unfused_line(choice.reason, is_partly_fused=choice.fusing is not None)] if choice.reason else []


def on_plain_path(forward: Forward, reason: str) -> Forward:
    return _noting(replace(forward, reason=reason), plain_path_line(reason))


def _noting(forward: Forward, *lines: str) -> Forward:
    return replace(forward, fallbacks=(*forward.fallbacks, *lines))
