"""Exports a policy: writes it, loads it again to compare, and describes it in a model card."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from transformers import PreTrainedModel

from lit_llm import terminal
from lit_llm.checkpoint.history import RunHistory
from lit_llm.errors import first_line, require
from lit_llm.export.adapter_files import save_adapter
from lit_llm.export.gguf import add_gguf, check_tools
from lit_llm.export.hub import check_access
from lit_llm.export.model_card import ModelCard
from lit_llm.export.options import ExportOptions
from lit_llm.export.original_base import on_original_base
from lit_llm.export.quantizing import quantize
from lit_llm.export.verification import Verification
from lit_llm.export.vllm_adapter import ServedAdapter
from lit_llm.export.weights import base_dtype, file_tensors, write_shards
from lit_llm.export.writing import (
    FlawedExport,
    as_shipped,
    require_vacant,
    save_policy_tokenizer,
    save_side_files,
    staging_folder,
    unloaded_tensors,
)
from lit_llm.inference.loading import write_format
from lit_llm.model.base_folder import BaseFolder, download_extras
from lit_llm.model.projector import FILE as PROJECTOR_FILE
from lit_llm.model.spilling import spilling
from lit_llm.model.towers import with_towers
from lit_llm.policy import Policy
from lit_llm.seeds import seeded
from lit_llm.terminal import listing
from lit_llm.tuning import Tuning

# For the weights that stay unquantised. The int8 kernels take float16, and warn about anything else.
_UNQUANTIZED_DTYPES: dict[str | None, str] = {"int8": "float16", "int4": "bfloat16"}


def check_ahead(options: ExportOptions, tuning: Tuning) -> None:
    """Refuse at the start of a run what would fail at its end. With `hub_repo` set, this asks the hub."""
    has_result = options.model or tuning.freezes_base
    require(has_result or not options.hub_repo, "export.hub_repo has nothing to upload, as export.model is false")
    check_access(options)
    if options.gguf:
        check_tools(options.gguf)


def export_model(
    policy: Policy,
    folder: str | Path,
    options: ExportOptions | None = None,
    history: RunHistory | None = None,
    overwrite: bool = False,
    device: torch.device | None = None,
) -> Verification:
    """Write `policy` for plain transformers. `policy` is not changed.

    The verification computes on `device`, by default the model's own.
    """
    folder = Path(folder).expanduser()
    options = options or ExportOptions()
    history = history or RunHistory()
    device = device or policy.model.device
    require_vacant(folder, overwrite)
    if options.gguf:
        check_tools(options.gguf)
    policy = on_original_base(policy, options, history.rows, device)
    verification = Verification(policy, history.rows, device)
    with seeded(0, "export"), spilling(policy.is_mapped), staging_folder(folder, overwrite) as staging:
        base = _base_of(policy)
        merged = policy.tuning.merged(policy.model)
        dtype = _dtype_name(options, base, merged)
        is_rounded = options.quantize or options.dtype == "base" or getattr(torch, dtype) != merged.dtype
        if options.compare and is_rounded and merged is not policy.model:
            verification.merge(merged)
        model = as_shipped(with_towers(merged), policy.source)
        save_side_files(model, policy, base, dtype, staging)
        base_dtypes = base.inventory.dtypes if base else {}
        tensors = file_tensors(model, getattr(torch, dtype), base_dtypes, each_as_in_base=options.dtype == "base")
        del merged, model
        unloaded = unloaded_tensors(base, policy.source)
        write_shards(tensors if options.quantize else chain(tensors, unloaded), staging)

        failure = _quantize(staging, options, dtype, device, policy)
        if options.quantize:
            write_shards(unloaded, staging)  # only now, since quantising would drop them
        card = ModelCard(policy, history, replace(options, quantize=None) if failure else options, dtype)
        _write_side_files(policy, card, staging)
        if failure:
            raise FlawedExport(f"quantising failed, so it holds the model in {dtype}: {failure}")
        if options.compare:
            verification.model(staging, options.quantize, base)
            _report(verification, card, staging, folder)
    if options.gguf:
        add_gguf(policy, options.gguf, folder, history.settings.get("system_prompt"))
    return verification


def _base_of(policy: Policy) -> BaseFolder | None:
    download_extras(policy.source)
    base = policy.base_folder()
    if base and base.lost:
        terminal.warn(f"{policy.source.name} is gone, so the export cannot take over its {listing(base.lost)}")
    if base and (others := [name for name in base.other_weights if name != PROJECTOR_FILE]):
        terminal.note(f"The export leaves out {listing(others)}, which the base's index does not name")
    return base


def _dtype_name(options: ExportOptions, base: BaseFolder | None, merged: PreTrainedModel) -> str:
    as_trained = str(merged.dtype).removeprefix("torch.")
    if options.dtype != "base":
        return options.dtype or _UNQUANTIZED_DTYPES.get(options.quantize) or as_trained
    found = base_dtype(base.inventory if base else None)
    if found is None:
        terminal.note(f"dtype is base, but this model has no files that tell its dtype; the export is in {as_trained}")
    return found or as_trained


def _quantize(folder: Path, options: ExportOptions, dtype: str, device: torch.device, policy: Policy) -> str | None:
    """Gives what went wrong, if anything did. The unquantised weights are then still there, and worth keeping."""
    try:
        if options.quantize:
            quantize(folder, options.quantize, getattr(torch, dtype), device, policy.source.trust_remote_code)
    except Exception as error:
        return first_line(error)
    return None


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
    with seeded(0, "export"), spilling(policy.is_mapped), staging_folder(folder, overwrite) as staging:
        save_adapter(policy, staging)
        save_policy_tokenizer(policy, policy.base_folder(), staging)
        served = ServedAdapter.read(policy, staging)
        card = ModelCard(policy, history, options, dtype=None, served=served)
        _write_side_files(policy, card, staging)
        if served and served.warning:
            terminal.warn(f"{folder}: {served.warning}")
        if options.compare:
            verification.adapter(staging)
            _report(verification, card, staging, folder)
    return verification


def _write_side_files(policy: Policy, card: ModelCard, folder: Path) -> None:
    policy.save_extras(folder)
    write_format("chat" if policy.chat else "text", folder)
    card.write(folder)


def _report(verification: Verification, card: ModelCard, staging: Path, folder: Path) -> None:
    card.write(staging, verification)
    if verification.skipped:
        terminal.warn(f"{folder}: {verification.summary}")
    elif verification.difference:
        terminal.out.print(terminal.visible(f"{folder}: {verification.summary}"))
    if verification.warning:
        terminal.warn(verification.warning)
    if verification.error:
        raise FlawedExport(f"it is not the trained model: {verification.error}")
