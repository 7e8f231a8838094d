"""Where a command starts from: its run folder, its checkpoint and its data."""

import os
from pathlib import Path

from lit_llm import terminal
from lit_llm.callbacks.checkpoints import by_step
from lit_llm.checkpoint import format as checkpoints
from lit_llm.checkpoint.io import DamagedCheckpoint
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import UserError, require
from lit_llm.run_folder import RunFolder


def named_folder(cli: CommandLine) -> RunFolder | None:
    root = cli.config_init.trainer.default_root_dir
    return None if root is None else RunFolder(_storage(cli) / Path(root).expanduser())


def new_folder(cli: CommandLine) -> RunFolder:
    """The first rank names it, and the ranks that it starts find the name in the environment."""
    variable = "LIT_LLM_RUN_FOLDER"
    if terminal.is_first_rank() or variable not in os.environ:
        os.environ[variable] = str(RunFolder.new(_storage(cli)).path)
    return RunFolder(Path(os.environ[variable]))


def _storage(cli: CommandLine) -> Path:
    storage = cli.config_init.ray.storage_path
    return Path(storage).expanduser().absolute() if storage else Path()


def newest_sound(folder: RunFolder) -> Path | None:
    """The last checkpoint, or if that is damaged the newest that is not. None if there never was one."""
    candidates = [path for path in (folder.last, *reversed(by_step(folder.checkpoints))) if path.exists()]
    for path in candidates:
        try:
            step = checkpoints.read(path, verify=True)["global_step"]
        except DamagedCheckpoint:
            continue
        if path != candidates[0]:
            terminal.warn(f"{candidates[0]} is damaged; falling back to {path.name}, from step {step:,}")
        return path
    require(not candidates, f"every checkpoint in {folder.checkpoints} is damaged; remove them to start again")
    return None


def chosen(asked: str, folder: RunFolder | None) -> Path:
    """The checkpoint that `--ckpt_path` means, which must exist."""
    if asked in ("last", "best"):
        if folder is None:
            raise UserError(f"--ckpt_path {asked} needs to know the run: set trainer.default_root_dir")
        path = folder.best if asked == "best" else newest_sound(folder) or folder.last
    else:
        path = Path(asked).expanduser()
    checkpoints.read(path, verify=asked != "last")
    return path


def resume_from(asked: str | None, folder: RunFolder) -> Path | None:
    """The checkpoint for `fit` to go on from. Refuses a folder that holds another run."""
    if asked == "last":
        if path := newest_sound(folder):
            return path
        results = [path for path in (folder.model, folder.adapter) if path.exists()]
        require(not results, f"{folder.path} has a result but no checkpoint; choose another trainer.default_root_dir")
        terminal.note(f"{folder.path} has no checkpoint yet, so the run starts from the beginning")
        return None
    path = None if asked is None else chosen(asked, folder)
    is_own = path is not None and path.resolve().parent == folder.checkpoints.resolve()
    if (contents := folder.contents()) and not is_own and terminal.is_first_rank():
        raise UserError(
            f"{folder.path} holds a run already (it has {contents[0].name}). "
            "Resume it with --ckpt_path last, or choose another --trainer.default_root_dir."
        )
    return path


def prepare_data(cli: CommandLine, path: Path | None, stage: str) -> int:
    """Read the data before anything is written or loaded, and give the number of steps done so far."""
    module, data, step = cli.model, cli.datamodule, 0
    module.accept(data)
    if path is not None:
        checkpoint = checkpoints.read(path)
        data.keep_date(checkpoint.get(type(data).__qualname__))
        step = checkpoint["global_step"]
    data.prepare(module.tokenizer, module.max_positions)
    data.require_rows(stage)
    return step
