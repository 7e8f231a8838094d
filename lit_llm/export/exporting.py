"""Exports a policy: writes it, loads it again to compare, and describes it in a model card."""

from dataclasses import replace
from pathlib import Path

import torch

from lit_llm import terminal
from lit_llm.checkpoint.history import RunHistory
from lit_llm.errors import UserError, first_line, require
from lit_llm.export.hub import check_access
from lit_llm.export.model_card import ModelCard
from lit_llm.export.options import ExportOptions
from lit_llm.export.quantizing import quantize
from lit_llm.export.verification import Verification
from lit_llm.export.writing import cast, require_vacant, save_model, save_tokenizer, vacant
from lit_llm.inference.loading import write_format
from lit_llm.model.adapter_merge import copy_earlier_adapters
from lit_llm.model.spilling import spilling
from lit_llm.options import as_options
from lit_llm.policy import Policy
from lit_llm.seeds import seeded
from lit_llm.tuning import Tuning

# The dtype of what is not quantised. The int8 kernels take float16, and warn about anything else.
_BESIDE: dict[str | None, str] = {"int8": "float16", "int4": "bfloat16"}


def check_ahead(options: ExportOptions, tuning: Tuning) -> None:
    """Refuse at the start of a run what would fail at its end. With `hub_repo` set, this asks the hub."""
    has_result = options.model or tuning.freezes_base
    require(has_result or not options.hub_repo, "export.hub_repo has nothing to upload, as export.model is false")
    check_access(options)


def export_model(
    policy: Policy,
    folder: str | Path,
    options: ExportOptions | None = None,
    history: RunHistory | None = None,
    overwrite: bool = False,
    device: torch.device | None = None,
) -> Verification:
    """Write `policy` for plain transformers, and leave it as it was.

    The files are in place before they are checked, and stay if the check fails: they may be the only copy.
    The check computes on `device`, by default the model's own.
    """
    folder, options = Path(folder).expanduser(), as_options(ExportOptions, options, "export")
    history = history or RunHistory()
    require_vacant(folder, overwrite)
    device = device or policy.model.device
    check = Verification(policy, history.rows, device)
    setback = None
    with seeded(0, "export"), spilling(policy.is_mapped):  # loading and merging draw random numbers
        merged = policy.tuning.merged(policy.model)
        name = options.dtype or _BESIDE.get(options.quantize) or str(merged.dtype).removeprefix("torch.")
        dtype = getattr(torch, name)
        with vacant(folder, overwrite) as place:
            save_model(cast(merged, dtype), policy.source.tokenizer, policy.chat, place)
            if options.quantize:
                try:
                    quantize(place, options.quantize, dtype, device, policy.source.trust_remote_code)
                except Exception as error:  # the whole weights are worth keeping, whatever went wrong
                    setback, options = first_line(error), replace(options, quantize=None)
            card = ModelCard(policy, history, options, name)
            _complete(policy, card, place)
        require(not setback, f"quantising failed, so {folder} holds the model in {name}: {setback}")
        if options.compare:
            if merged is not policy.model and (options.quantize or dtype != merged.dtype):
                check.merge(merged)
            del merged
            check.model(folder, options.quantize)
            _conclude(check, card, folder)
    return check


def export_adapter(
    policy: Policy,
    folder: str | Path,
    options: ExportOptions | None = None,
    history: RunHistory | None = None,
    overwrite: bool = False,
    device: torch.device | None = None,
) -> Verification:
    """As `export_model`, for the adapter alone. It stays as it was trained: `dtype` and `quantize` are the model's."""
    folder, options = Path(folder).expanduser(), as_options(ExportOptions, options, "export")
    history = history or RunHistory()
    check = Verification(policy, history.rows, device or policy.model.device)
    card = ModelCard(policy, history, options, dtype=None)
    with seeded(0, "export"), spilling(policy.is_mapped):
        with vacant(folder, overwrite) as place:
            policy.tuning.save_adapter(policy.model, place)
            save_tokenizer(policy.source.tokenizer, policy.chat, place)
            copy_earlier_adapters(policy.source.adapters, place)
            _complete(policy, card, place)
        if options.compare:
            check.adapter(folder)
            _conclude(check, card, folder)
    return check


def _complete(policy: Policy, card: ModelCard, place: Path) -> None:
    policy.save_extras(place)
    write_format("chat" if policy.chat else "text", place)
    card.write(place)


def _conclude(check: Verification, card: ModelCard, folder: Path) -> None:
    card.write(folder, check)
    if check.skipped:
        terminal.warn(f"{folder}: {check.summary}")
    elif check.difference:
        terminal.out.print(terminal.visible(f"{folder}: {check.summary}"))
    if check.warning:
        terminal.warn(check.warning)
    if check.error:
        raise UserError(f"{folder} is written, but it is not the trained model: {check.error}")
