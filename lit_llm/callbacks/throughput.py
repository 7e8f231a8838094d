"""Logs speed, the use of the GPU's arithmetic, and peak memory."""

import re
import sys
import time
import warnings
from typing import Any

import lightning as L
import psutil
import torch
from lightning.fabric.utilities.throughput import get_available_flops

from lit_llm.batch import Batch, Step
from lit_llm.callbacks.module_view import view_of
from lit_llm.errors import require
from lit_llm.model.flops import training_flops
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.names import backend_of
from lit_llm.tuning.active import ActiveSet

# Lightning takes these for other GPUs (an L40S for an L4, an A4000 for an A40), or lists a rate that is not the
# dense one of their tensor cores. No figure is better than a wrong one.
_MISREAD = re.compile(r"H100 NVL|H200|L40|A40|A6000|A10G|T4\d|A1000|RTX", re.IGNORECASE)
_H200_16_BIT = 989.4e12  # an H100 SXM's, whose chip it has


class Throughput(L.Callback):
    """Speed is in the examples' own tokens, over all ranks, and includes the wait for the loader."""

    def __init__(self, peak_tflops: float | None = None) -> None:
        """Log `perf/mfu` too, wherever the device's peak is known.

        Args:
            peak_tflops: One device's dense peak at the run's precision, for a GPU that is not recognised.
        """
        require(peak_tflops is None or peak_tflops > 0, f"peak_tflops must be above 0, not {peak_tflops}")
        self.peak_tflops = peak_tflops
        self._flops: float | None = None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        given = self.peak_tflops
        self._peak = given * 1e12 if given else peak_flops(trainer.strategy.root_device, trainer.precision)
        self.restart()  # a run that resumes in mid-epoch starts no epoch

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.restart()  # DPO's reference pass is over by now

    on_validation_end = on_train_epoch_start

    def restart(self) -> None:
        """Leave the time since the last step out of the next one's."""
        self._since = time.perf_counter()

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, step: Step, index: int) -> None:
        self._step = step

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Any) -> None:
        # Only now is it certain which weights this step trained: a tuning may change them at either end of it.
        if self._peak:
            module = view_of(pl_module)
            backend = backend_of(trainer.strategy)
            self._flops = _own_flops(module.policy.active, self._step.micro_batches, backend)
            if module.forward_only_batches:
                self._flops += _own_flops(module.policy.active, module.forward_only_batches, backend, backward=False)
            self._flops += sum(training_flops(one.model, self._step.micro_batches) for one in module.frozen_forwards)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, _: Any, step: Step, index: int
    ) -> None:
        seconds = time.perf_counter() - self._since
        pl_module.log("perf/tokens_per_second", step.tokens / seconds, batch_size=1)
        pl_module.log("perf/peak_memory_gb", peak_memory(pl_module.device) / 1e9, batch_size=1)
        if self._peak and self._flops is not None:
            pl_module.log("perf/mfu", self._flops / seconds / self._peak, batch_size=1)
        self.restart()


def leave_untimed(trainer: L.Trainer) -> None:
    """Keep the work that was just done, such as saving, out of the next step's speed."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Throughput):
            callback.restart()


def _own_flops(active: ActiveSet, batches: list[Batch], backend: Backend, backward: bool = True) -> float:
    """The first rank's work. In a pipeline its model has only the first stage's layers, and its head is idle."""
    stages = backend.pipeline_stages
    sharing_the_work = backend.ranks / backend.data_ranks / stages
    sliced = active.sliced_shares()
    flops = training_flops(active.model, batches, runs_head=stages == 1, backward=backward, sliced=sliced)
    return flops / sharing_the_work


def peak_flops(device: torch.device, precision: str) -> float | None:
    """The most operations a second that `device` can do at one of Lightning's precisions, if that is known."""
    dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32, "64": torch.float64}
    dtype = dtypes.get(precision.partition("-")[0])
    if device.type != "cuda" or dtype is None:
        return None
    name = torch.cuda.get_device_name(device)
    if "H200" in name and "NVL" not in name and dtype.itemsize == 2:
        return _H200_16_BIT
    if _MISREAD.search(name):
        return None
    with warnings.catch_warnings(action="ignore"):
        return get_available_flops(device, dtype)


def peak_memory(device: torch.device) -> int:
    """The most bytes that were in use: by tensors on a CUDA device, and otherwise by this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
