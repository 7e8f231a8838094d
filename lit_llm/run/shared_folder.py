"""Finds out before training, and not at the first save, whether all ranks share the run folder."""

import time

import lightning as L
import torch

from lit_llm.errors import require
from lit_llm.run_folder import RunFolder
from lit_llm.strategies.names import backend_of
from lit_llm.terminal import listing

_SECONDS_TO_APPEAR = 5  # a network file system may be slow to show a new file


class SharedFolderCheck(L.Callback):
    """Every rank must see the lock that the first rank, or Ray's driver, holds; and resume after the same `step`."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder = folder
        self.step = step

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        folder = trainer.strategy.broadcast(self.folder)
        step = trainer.strategy.broadcast(self.step)
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not folder.lock.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        backend = backend_of(trainer.strategy)
        is_apart = torch.zeros(trainer.world_size, device=backend.device)
        is_apart[trainer.global_rank] = not folder.lock.exists() or step != self.step
        ranks = backend.reduce_all_ranks(is_apart, "sum").nonzero().flatten().tolist()
        remedy = "put trainer.default_root_dir (or on Ray, ray.storage_path) on a disk that all nodes share"
        require(not ranks, f"the run folder {folder.path} cannot be seen from rank {listing(ranks)}; {remedy}")
