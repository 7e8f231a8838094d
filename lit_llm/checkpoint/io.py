"""A checkpoint on disk: one file, or a folder with a part from each rank. Neither is ever half written."""

import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy

from lit_llm.errors import UserError, require
from lit_llm.storage import atomically, partial_of, remove, replace

_PARTS = "lit_llm_parts"  # in the first part, how many there are


class DamagedCheckpoint(UserError):
    pass


def read(path: str | Path, verify: bool = False) -> dict[str, Any]:
    """Open a checkpoint without running code from it. Its tensors stay on disk until they are used.

    With `verify`, every byte is first compared with the checksums that were written with it.
    """
    path = Path(path)
    require(path.exists(), f"there is no checkpoint {path}")
    try:
        checkpoint = _load(_part(path, 0) if path.is_dir() else path, verify)
        for rank in range(1, checkpoint.pop(_PARTS) if path.is_dir() else 1):
            part = _load(_part(path, rank), verify)
            checkpoint["state_dict"] |= part["state_dict"]
            for merged, own in zip(checkpoint.get("optimizer_states", []), part["optimizer_states"], strict=True):
                merged["state"] |= own["state"]
    except Exception as error:  # a damaged archive fails in many ways
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint of lit-llm") from error
    return checkpoint


def write(checkpoint: dict[str, Any], path: Path) -> None:
    with atomically(path) as partial:
        _save(checkpoint, partial, path)


def write_part(checkpoint: dict[str, Any], path: Path, rank: int, strategy: ParallelStrategy) -> None:
    """Every rank calls this with its share of the tensors. The folder gets its name when all have written."""
    partial = partial_of(path)
    if rank == 0:
        remove(partial)
        partial.mkdir(parents=True)
    strategy.barrier()
    require(partial.is_dir(), f"rank {rank} cannot see {path.parent}: all nodes must share the run's folder")
    own = {"state_dict": checkpoint["state_dict"], "optimizer_states": checkpoint.get("optimizer_states", [])}
    try:
        _save(checkpoint | {_PARTS: strategy.world_size} if rank == 0 else own, _part(partial, rank), path)
    except UserError:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    strategy.barrier()
    if rank == 0:
        replace(partial, path)


def link(checkpoint: Path, name: Path) -> None:
    """Give a checkpoint a second name, which takes no space where the file system has hard links."""

    def link_file(source: str | Path, target: str | Path) -> None:
        try:
            os.link(source, target)
        except OSError:  # some network and FAT file systems have none
            shutil.copyfile(source, target)

    with atomically(name) as partial:
        if checkpoint.is_dir():
            shutil.copytree(checkpoint, partial, copy_function=link_file)
        else:
            link_file(checkpoint, partial)


class CheckpointFiles(TorchCheckpointIO):
    """Writes straight to disk, where Lightning first makes a copy in memory, and reads sharded checkpoints too."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        return write(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
        if "://" in str(path) or (weights_only is False and Path(path).is_file()):
            return super().load_checkpoint(path, weights_only=weights_only is not False)
        return read(path)


def _part(folder: Path, rank: int) -> Path:
    return folder / f"part-{rank:05}.pt"


def _load(file: Path, verify: bool) -> Any:
    if verify:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)


def _save(contents: dict[str, Any], file: Path, checkpoint: Path) -> None:
    try:
        with file.open("wb") as stream:
            torch.save(contents, stream)
            stream.flush()
            os.fsync(stream.fileno())
    except (OSError, RuntimeError) as error:  # torch's writer raises the second while it handles the first
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"{checkpoint} could not be written: {cause.strerror}. Earlier checkpoints are unharmed; "
            "make room, and resume with --ckpt_path last"
        ) from error
