"""Decides which checkpoint a run resumes from, and whether that checkpoint is of the same run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_llm import terminal
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.io import DamagedCheckpoint
from lit_llm.data.module import DataState, PostTrainingData
from lit_llm.errors import UserError, require
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.run_folder import CheckpointFolder, RunFolder

# By the name that a message gives it, each setting's value in the checkpoint and its value now.
Comparison = dict[str, tuple[Any, Any]]


def resume_from(asked: str | Path | None, folder: RunFolder) -> Path | None:
    """The checkpoint for `fit` to go on from. Refuses a folder that holds another run."""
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


def require_same_tuning(checkpoint: Checkpoint, settings: ModuleSettings) -> None:
    """All that must agree to load the weights, as for a validation."""
    _require_same({"the tuning": (checkpoint.policy.tuning, settings.tuning.describe())})


def require_same_training(checkpoint: Checkpoint, settings: ModuleSettings, policy: Policy) -> None:
    """All of the module that must agree to go on training."""
    saved = checkpoint.policy
    comparison: Comparison = {
        "the tuning": (saved.tuning, settings.tuning.describe()),
        "the objective": (checkpoint.objective, settings.objective),
        "the optimizer": (checkpoint.optimizer_name, settings.optimizer.name),
        "config_overrides": (saved.origin["config_overrides"], settings.source.config_overrides),
    }
    if saved.start and policy.start and saved.start != policy.start:
        comparison["the model"] = f"{saved.name} (weights {saved.start})", f"{settings.source.name} ({policy.start})"
    reference = checkpoint.reference
    if reference and settings.has_reference:
        comparison["the reference"] = reference.name or "step 0", settings.reference or "step 0"
    _require_same(comparison)


def continue_training(
    checkpoint: Checkpoint, settings: ModuleSettings, policy: Policy, data: PostTrainingData, fused: bool
) -> None:
    """See that the steps are the same, and change the checkpoint to what Lightning must restore."""
    saved_data = checkpoint.data_state(type(data))
    if saved_data:
        _require_same_steps(saved_data, data.state())
    checkpoint.rewind_epoch(data.plan.steps_per_epoch)
    # The optimizer gets only its moments from the checkpoint, so that a change to its settings takes effect.
    decays = [decay for names, decay in zip(policy.groups, (True, False), strict=True) if names]
    checkpoint.write_optimizer_settings(settings.optimizer.group_settings(decays, settings.lr, fused=fused))


def _require_same_steps(saved: DataState, now: DataState) -> None:
    """All of the data that must agree for the same examples to make each step."""
    digest = "the digest of the training tokens (rows, features, template, tokenizer, length)"
    _require_same(
        {
            "seed_everything": (saved.seed, now.seed),
            "global_batch_size": (saved.global_batch_size, now.global_batch_size),
            "global_batch_tokens": (saved.global_batch_tokens, now.global_batch_tokens),
            "shuffle": (saved.shuffle, now.shuffle),
            "the sources' weights": (saved.source_weights, now.source_weights),
            "the number of training examples": (saved.examples, now.examples),
            digest: (saved.digest, now.digest),
        }
    )


def _require_same(comparison: Comparison) -> None:
    changes = [change for name, (was, now) in comparison.items() for change in _differences(name, was, now)]
    require(not changes, "the checkpoint is from a different run: " + "; ".join(changes))


def _differences(name: str, was: Any, now: Any) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        if was.get("class_path") != now.get("class_path"):
            yield from _differences(name, was.get("class_path"), now.get("class_path"))
            return
        for key in was | now:
            yield from _differences(name if key == "init_args" else f"{name}.{key}", was.get(key), now.get(key))
    elif was != now:
        yield f"{name} was {was} and is {now}"
