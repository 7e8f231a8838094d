"""Exports a policy: writes it, loads it again to compare, and describes it in a model card."""

from dataclasses import replace
from pathlib import Path

import torch

from lit_llm import terminal
from lit_llm.checkpoint.history import RunHistory
from lit_llm.errors import first_line, require
from lit_llm.export.adapter_files import save_adapter
from lit_llm.export.from_base import copy_processors, copy_unloaded_tensors, restore_shipped_class
from lit_llm.export.hub import check_access
from lit_llm.export.model_card import ModelCard
from lit_llm.export.options import ExportOptions
from lit_llm.export.original_base import on_original_base
from lit_llm.export.quantizing import quantize
from lit_llm.export.verification import Verification
from lit_llm.export.vllm_adapter import ServedAdapter
from lit_llm.export.writing import cast, require_vacant, save_model, save_tokenizer, staging_folder
from lit_llm.inference.loading import write_format
from lit_llm.model.spilling import spilling
from lit_llm.policy import Policy
from lit_llm.seeds import seeded
from lit_llm.tuning import Tuning

# For the weights that stay unquantised. The int8 kernels take float16, and warn about anything else.
_UNQUANTIZED_DTYPES: dict[str | None, str] = {"int8": "float16", "int4": "bfloat16"}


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
    """Write `policy` for plain transformers. `policy` is not changed.

    The files are in place before they are verified, and stay if that fails: they may be the only copy.
    The verification computes on `device`, by default the model's own.
    """
    folder = Path(folder).expanduser()
    options = options or ExportOptions()
    history = history or RunHistory()
    device = device or policy.model.device
    require_vacant(folder, overwrite)
    policy = on_original_base(policy, options, history.rows, device)
    verification = Verification(policy, history.rows, device)
    failure = None
    with seeded(0, "export"), spilling(policy.is_mapped):  # loading and merging draw random numbers
        merged = policy.tuning.merged(policy.model)
        name = options.dtype or _UNQUANTIZED_DTYPES.get(options.quantize) or str(merged.dtype).removeprefix("torch.")
        dtype = getattr(torch, name)
        with staging_folder(folder, overwrite) as staging:
            save_model(cast(merged, dtype), policy.source.tokenizer, policy.chat, staging)
            restore_shipped_class(policy.source, merged.config, staging)
            if options.quantize:
                try:
                    quantize(staging, options.quantize, dtype, device, policy.source.trust_remote_code)
                except Exception as error:  # the unquantised weights are worth keeping, whatever went wrong
                    failure = first_line(error)
                    options = replace(options, quantize=None)
            copy_unloaded_tensors(policy.source, staging)
            copy_processors(policy.source, staging)
            card = ModelCard(policy, history, options, name)
            _write_side_files(policy, card, staging)
        require(not failure, f"quantising failed, so {folder} holds the model in {name}: {failure}")
        if options.compare:
            if merged is not policy.model and (options.quantize or dtype != merged.dtype):
                verification.merge(merged)
            del merged
            verification.model(folder, options.quantize)
            _report(verification, card, folder)
    return verification


def export_adapter(
    policy: Policy,
    folder: str | Path,
    options: ExportOptions | None = None,
    history: RunHistory | None = None,
    overwrite: bool = False,
    device: torch.device | None = None,
) -> Verification:
    """As `export_model`, for one adapter with all earlier stages. `dtype`, `quantize` and `merge_into` do not apply."""
    folder = Path(folder).expanduser()
    options = options or ExportOptions()
    history = history or RunHistory()
    verification = Verification(policy, history.rows, device or policy.model.device)
    with seeded(0, "export"), spilling(policy.is_mapped):
        with staging_folder(folder, overwrite) as staging:
            save_adapter(policy, staging)
            save_tokenizer(policy.source.tokenizer, policy.chat, staging)
            served = ServedAdapter.read(policy, staging)
            card = ModelCard(policy, history, options, dtype=None, served=served)
            _write_side_files(policy, card, staging)
        if served and served.warning:
            terminal.warn(f"{folder}: {served.warning}")
        if options.compare:
            verification.adapter(folder)
            _report(verification, card, folder)
    return verification


def _write_side_files(policy: Policy, card: ModelCard, folder: Path) -> None:
    policy.save_extras(folder)
    write_format("chat" if policy.chat else "text", folder)
    card.write(folder)


def _report(verification: Verification, card: ModelCard, folder: Path) -> None:
    card.write(folder, verification)
    if verification.skipped:
        terminal.warn(f"{folder}: {verification.summary}")
    elif verification.difference:
        terminal.out.print(terminal.visible(f"{folder}: {verification.summary}"))
    if verification.warning:
        terminal.warn(verification.warning)
    require(not verification.error, f"{folder} is written, but it is not the trained model: {verification.error}")
