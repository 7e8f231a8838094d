"""Exports from checkpoints: at the end of a run, and at any time later."""

import shlex
from pathlib import Path
from typing import Any

import torch

from lit_llm import terminal
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.history import RunHistory
from lit_llm.errors import UserError, require
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.hub import check_access, publish
from lit_llm.export.options import ExportOptions
from lit_llm.inference.loading import FORMAT_FILE
from lit_llm.policy import Policy
from lit_llm.run_folder import RunFolder


def policy_in(path: Path, **source: Any) -> Policy:
    """A checkpoint's policy, ready to export. `source` holds changes to its model source."""
    checkpoint = Checkpoint.read(path)
    # A sharded checkpoint's model may be larger than CPU memory.
    policy = (
        checkpoint.policy.mapped(checkpoint.weights, **source) if path.is_dir() else checkpoint.load_policy(**source)
    )
    policy.kept_extras = RunFolder.around(path).base_extras
    return policy.unpacked()


def best_of(folder: RunFolder, trust_remote_code: bool) -> tuple[Policy, RunHistory]:
    """The policy of the best validation, and its history."""
    require(folder.best.exists(), "export.checkpoint is best, but no validation gave a finite loss")
    checkpoint = Checkpoint.read(folder.best, verify=True)
    terminal.note(f"The best checkpoint, which is exported, is that of step {checkpoint.step:,}")
    return policy_in(folder.best, trust_remote_code=trust_remote_code), checkpoint.history


def write_results(
    policy: Policy, history: RunHistory, folder: RunFolder, options: ExportOptions, device: torch.device | None = None
) -> None:
    """What a finished run leaves in its folder."""
    policy.kept_extras = folder.base_extras
    try:
        if policy.tuning.freezes_base:
            export_adapter(policy, folder.adapter, options, history, overwrite=True, device=device)
        if options.model:
            export_model(policy, folder.model, options, history, overwrite=True, device=device)
    except (UserError, OSError) as error:
        if not folder.last.exists():
            raise
        checkpoint = folder.best if options.checkpoint == "best" else folder.last
        again = shlex.join(["lit-llm", "export", str(checkpoint), "my-model"])
        raise UserError(f"{error}\nThe checkpoint is whole. To export it again:\n  {again}") from error
    publish(folder.model if options.model else folder.adapter, options)


def export_checkpoint(
    path: Path, folder: Path, options: ExportOptions, *, adapter: bool, overwrite: bool, **source: Any
) -> None:
    check_access(options)
    policy = policy_in(path, **source)
    _require_replaceable(folder, needed=[path, policy.source.name, *policy.source.adapter_folders])
    write = export_adapter if adapter else export_model
    try:
        write(policy, folder, options, Checkpoint.read(path).history, overwrite)
    except (UserError, OSError) as error:
        again = "run this command again with --overwrite" if folder.exists() else "run this command again"
        raise UserError(f"{error}\nThe checkpoint is whole. Once the cause is mended, {again}.") from error
    terminal.out.print(terminal.visible(f"The {'adapter' if adapter else 'model'} is in {folder}"))
    publish(folder, options)


def _require_replaceable(folder: Path, needed: list[Path | str]) -> None:
    """Overwriting deletes the whole folder, so it must be an export of ours, and hold nothing that the run needs."""
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    require((folder / FORMAT_FILE).is_file(), f"{folder} holds something other than an export; choose another folder")
    for path in map(Path, needed):
        is_inside = path.exists() and path.resolve().is_relative_to(folder.resolve())
        require(not is_inside, f"overwriting {folder} would delete {path}, which this export is made from")
