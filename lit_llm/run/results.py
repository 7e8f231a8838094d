"""What a finished run leaves in its folder."""

from pathlib import Path
from typing import Any

import torch

from lit_llm import terminal
from lit_llm.callbacks.history import History
from lit_llm.checkpoint import format as checkpoints
from lit_llm.checkpoint.history import RunHistory
from lit_llm.checkpoint.resume import weights_in
from lit_llm.errors import require
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.hub import publish
from lit_llm.export.options import ExportOptions
from lit_llm.objectives.sft import SFTModule
from lit_llm.policy import Policy
from lit_llm.run_folder import RunFolder


def policy_in(checkpoint: Path, **source: Any) -> Policy:
    """Ready to export, in which the objective and the optimizer have no part."""
    if checkpoint.is_dir():  # it is sharded, so its model may be larger than CPU memory
        contents = checkpoints.read(checkpoint)
        saved = checkpoints.entry(contents)["policy"]
        return Policy.mapped(saved, weights_in(contents["state_dict"]), **source).unpacked()
    return SFTModule.load_from_checkpoint(checkpoint, optimizer=None, schedule=None, **source).policy.unpacked()


def best_of(folder: RunFolder, trust_remote_code: bool) -> tuple[Policy, RunHistory]:
    """The policy with the lowest validation loss, and its history."""
    require(folder.best.exists(), "export.checkpoint is best, but no validation gave a finite loss")
    checkpoint = checkpoints.read(folder.best, verify=True)
    terminal.note(f"The best checkpoint, which is exported, is that of step {checkpoint['global_step']:,}")
    return policy_in(folder.best, trust_remote_code=trust_remote_code), History.saved_in(checkpoint)


def write_results(
    policy: Policy, history: RunHistory, folder: RunFolder, options: ExportOptions, device: torch.device | None = None
) -> None:
    if policy.tuning.freezes_base:
        export_adapter(policy, folder.adapter, options, history, overwrite=True, device=device)
    if options.model:
        export_model(policy, folder.model, options, history, overwrite=True, device=device)
    publish(folder.model if options.model else folder.adapter, options)
