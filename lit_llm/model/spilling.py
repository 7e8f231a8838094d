"""Keeps a model that is too large for CPU memory in files, from which its tensors are memory-mapped.

Weights that are loaded as they were saved are mapped already. This is for computed ones: stacked, cast, merged or
gathered. Each file is named after its contents, so the ranks of a node, which compute the same tensors, share one copy.
"""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from unittest import mock

import torch
import xxhash
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lit_llm import terminal
from lit_llm.storage import atomically, cache_folder

_spill_folder: ContextVar["_SpillFolder | None"] = ContextVar("spill_folder", default=None)


@contextmanager
def spilling(enabled: bool = True) -> Iterator[None]:
    """Context in which `spill` takes effect. A spilled tensor outlives the context, and uses disk until freed."""
    if is_spilling() or not enabled:
        yield
        return
    with ExitStack() as stack:
        token = _spill_folder.set(_SpillFolder(stack))
        stack.callback(_spill_folder.reset, token)
        yield


def is_spilling() -> bool:
    return _spill_folder.get() is not None


def spill(tensor: Tensor) -> Tensor:
    """While `spilling`, a copy of a CPU tensor that is mapped from a file. Otherwise the tensor itself."""
    folder = _spill_folder.get()
    if folder is None or not tensor.is_cpu or not tensor.numel():
        return tensor
    is_mapped = not tensor.untyped_storage().resizable()  # torch can resize only what it has allocated
    if is_mapped:
        return tensor
    # Writing a view would leave its storage unresizable, and the other views of it would pass for mapped ones.
    is_view = tensor.nbytes < tensor.untyped_storage().nbytes()
    return folder.mapped(tensor.clone() if is_view else tensor)


@contextmanager
def spill_loaded_weights() -> Iterator[None]:
    """Context for `from_pretrained`, which then spills each weight that it stacks or casts before it reads the next."""

    def on_registration(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if type(weight) is nn.Parameter:  # a quantised one has other references to its data
            weight.data = spill(weight.data)

    with ExitStack() as stack:
        if is_spilling():
            # transformers' threads would cast all the weights ahead of time.
            stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
            stack.enter_context(register_module_parameter_registration_hook(on_registration))
        yield


class _SpillFolder:
    """The node's spill folder, which is opened at the first tensor and closed by `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folder: Path | None = None
        self._has_failed = False

    def mapped(self, tensor: Tensor) -> Tensor:
        if self._has_failed:
            return tensor
        try:
            file = self._write(tensor)
        except OSError as error:
            self._has_failed = True
            terminal.warn(
                f"weights stay in CPU memory, as they cannot be written to the cache folder ({error}); "
                "set LIT_LLM_CACHE to a folder on a disk with room"
            )
            return tensor
        # The mapping is private, so a change to the tensor does not reach the file or another rank.
        return torch.from_file(str(file), shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)

    def _write(self, tensor: Tensor) -> Path:
        if self._folder is None:
            self._folder = self._stack.enter_context(_node_folder())
        data = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data
        file = self._folder / xxhash.xxh3_128_hexdigest(data)
        with FileLock(self._folder / "writing.lock"):
            if not file.exists():
                with atomically(file) as partial:
                    partial.write_bytes(data)
        return file


@contextmanager
def _node_folder() -> Iterator[Path]:
    """A folder that this node's processes share. The last to leave deletes it, as does the first to come after a kill.

    A deleted file stays readable where it is mapped. On a network file system that holds only for the node that
    deleted it, so each node has its own folder.
    """
    import fcntl  # not on Windows, where nothing is sharded

    folder = cache_folder("spill") / socket.gethostname()
    with folder.with_name(f"{folder.name}.lock").open("a+") as lock:

        def delete_if_alone() -> None:
            fcntl.flock(lock, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)

        delete_if_alone()
        fcntl.flock(lock, fcntl.LOCK_SH)
        folder.mkdir(exist_ok=True)
        try:
            yield folder
        finally:
            delete_if_alone()
