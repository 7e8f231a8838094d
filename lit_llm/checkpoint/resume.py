"""Decides which checkpoint a run resumes from, and whether it goes on as it was, with a named change, or not at all."""

import os
from dataclasses import dataclass
from pathlib import Path

from lit_llm import terminal
from lit_llm.checkpoint import differences
from lit_llm.checkpoint.differences import RunDescription
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.io import DamagedCheckpoint
from lit_llm.errors import UserError, require
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.run_folder import CheckpointFolder, RunFolder

_AFTER_CORRECTIONS = (
    "To go on with the rows as this run has read them, set --data.legacy_rows true. "
    "To train on the corrected rows, start anew in another trainer.default_root_dir"
)


@dataclass(frozen=True)
class Resumption:
    """How a run goes on from a checkpoint.

    Attributes:
        changes: Each setting that differs, with its old value and its new.
        earlier_changes: Those of earlier resumes, which the checkpoint's weights have been through.
        restarts_validation: Whether the monitored metric now measures something else, so its old values are void.
        kept_plan: How the turns of a rotation differ from those that a fresh start would choose.
    """

    step: int
    total_steps: float
    changes: list[str]
    earlier_changes: list[str]
    restarts_validation: bool
    kept_plan: str | None

    @property
    def dated_changes(self) -> list[str]:
        return [f"from step {self.step + 1:,}, {change}" for change in self.changes]

    def announce(self) -> None:
        for change in self.earlier_changes:
            terminal.note(f"Changed earlier in this run: {change}")
        if self.step < self.total_steps:
            for change in self.dated_changes:
                terminal.warn(f"changed on resuming: {change}")
            if self.kept_plan:
                terminal.note(self.kept_plan)
            if self.restarts_validation:
                terminal.note("Validation now measures something else: the best checkpoint and patience start afresh")
        elif self.changes or self.step > self.total_steps:
            named = "; ".join(self.changes) or f"the run is to end at step {self.total_steps:,}"
            terminal.warn(f"{named}. No step is left to take, so the weights stay those of step {self.step:,}")


def decide(checkpoint: Checkpoint, now: RunDescription) -> Resumption:
    """The one rule for resuming. A difference that makes it another run is refused, and any other is named."""
    require(checkpoint.has_optimizer, "the checkpoint has only weights; to train them further, export it first")
    corrections = differences.of_corrections(checkpoint, now, "train")
    _refuse(corrections + differences.of_identity(checkpoint, now), _AFTER_CORRECTIONS if corrections else "")
    of_validation = differences.of_validation_loss(checkpoint, now)
    return Resumption(
        step=checkpoint.step,
        total_steps=now.total_steps,
        changes=differences.of_course(checkpoint, now) + of_validation,
        earlier_changes=checkpoint.history.changes,
        restarts_validation=bool(of_validation) and bool(now.data.validation_rows),
        kept_plan=_kept_plan(checkpoint, now),
    )


def _kept_plan(checkpoint: Checkpoint, now: RunDescription) -> str | None:
    if not checkpoint.active_set_state:
        return None
    active_set = now.policy.active if now.policy else now.settings.active_set
    return active_set.note_on_resuming(checkpoint.active_set_state, now.total_steps)


def keep_released_defaults(checkpoint: Checkpoint, settings: ModuleSettings) -> None:
    """Where the tuning is left to a default that has changed since the checkpoint's run began, keep the old one."""
    if settings.resume_tuning(checkpoint.policy.tuning):
        name = type(settings.given_tuning).__name__
        terminal.note(f"The checkpoint's run began with the {name} defaults of 0.1.0, and keeps them")


def has_other_layout(checkpoint: Checkpoint, settings: ModuleSettings, policy: Policy) -> bool:
    """Whether the same settings gave the checkpoint's release another class, or other weights to train."""
    saved = checkpoint.policy
    if saved.as_in_0_1 == policy.source.as_in_0_1 or saved.tuning != settings.tuning.describe():
        return False
    has_other_weights = checkpoint.weights.keys() != policy.shapes.keys() - policy.unsaved
    trains_fewer = not policy.tuning.freezes_base and policy.counts.trained < policy.counts.total
    return has_other_weights or trains_fewer or bool(policy.towers)


def require_same_tuning(checkpoint: Checkpoint, settings: ModuleSettings) -> None:
    """All that must agree to load the weights, as for a validation."""
    _refuse(differences.of_tuning(checkpoint, settings), remedy="Give the checkpoint's own tuning")


def _refuse(found: list[str], remedy: str = "") -> None:
    remedy = remedy or "Restore the old values to resume, or start anew in another trainer.default_root_dir"
    require(not found, f"the checkpoint is from a different run: {'; '.join(found)}. {remedy}.")


def resume_from(asked: str | Path | None, folder: RunFolder) -> Path | None:
    """The checkpoint for `fit` to go on from. Refuses a folder that holds another run."""
    was_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if was_requeued and (asked is None or folder.last.exists()):
        asked = "last"
    if asked == "last":
        path = newest_sound(folder)
        if path is None:
            has_result = folder.model.exists() or folder.adapter.exists()
            problem = f"{folder.path} has a result but no checkpoint; choose another trainer.default_root_dir"
            require(not has_result, problem)
            terminal.note(f"{folder.path} has no checkpoint yet, so the run starts from the beginning")
        return path
    path = None if asked is None else chosen(asked, folder)
    is_own = path is not None and path.resolve().parent == folder.checkpoints.resolve()
    contents = folder.contents()
    if contents and not is_own and terminal.is_first_rank():
        raise UserError(
            f"{folder.path} holds a run already (it has {contents[0].name}). "
            "Resume it with --ckpt_path last, or choose another --trainer.default_root_dir."
        )
    return path


def chosen(asked: str | Path, folder: RunFolder | None) -> Path:
    """The checkpoint that `ckpt_path` means, which must exist."""
    if asked in ("last", "best"):
        if folder is None:
            raise UserError(f"--ckpt_path {asked} needs to know the run: set trainer.default_root_dir")
        path = folder.best if asked == "best" else newest_sound(folder) or folder.last
    else:
        path = Path(asked).expanduser()
    Checkpoint.read(path, verify=asked != "last")
    return path


def newest_sound(folder: RunFolder) -> Path | None:
    """The last checkpoint, or if that is damaged the newest that is not. None if there never was one."""
    numbered = CheckpointFolder(folder.checkpoints).by_step().values()
    candidates = [path for path in (folder.last, *reversed(numbered)) if path.exists()]
    for path in folder.requeue_checkpoints():
        if not candidates or path.stat().st_mtime > candidates[0].stat().st_mtime:
            candidates.insert(0, path)
    for path in candidates:
        try:
            step = Checkpoint.read(path, verify=True).step
        except DamagedCheckpoint:
            continue
        if path != candidates[0]:
            terminal.warn(f"{candidates[0]} is damaged; falling back to {path.name}, from step {step:,}")
        return path
    require(not candidates, f"every checkpoint in {folder.checkpoints} is damaged; remove them to start again")
    return None
