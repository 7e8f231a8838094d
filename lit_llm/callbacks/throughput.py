"""Logs speed and peak memory."""

import sys
import time
from typing import Any

import lightning as L
import psutil
import torch

from lit_llm.batch import Step


class Throughput(L.Callback):
    """Speed is in the examples' own tokens, over all ranks, and includes the wait for the loader."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.restart()

    on_validation_end = on_train_start

    def restart(self) -> None:
        """Leave the time since the last step out of the next one's."""
        self._since = time.perf_counter()

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, _: Any, step: Step, index: int
    ) -> None:
        seconds = time.perf_counter() - self._since
        pl_module.log("perf/tokens_per_second", step.tokens / seconds, batch_size=1)
        pl_module.log("perf/peak_memory_gb", peak_memory(pl_module.device) / 1e9, batch_size=1)
        self.restart()


def peak_memory(device: torch.device) -> int:
    """The most bytes that were in use: by tensors on a CUDA device, and otherwise by this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
