"""Answers SIGTERM, Ctrl-C and SLURM's requeue signal by finishing the step and saving it."""

import signal
import threading
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from lit_llm import terminal
from lit_llm.callbacks.checkpoints import CheckpointSaver
from lit_llm.compat.lightning import is_stopping
from lit_llm.errors import Interrupted

SIGNALS = signal.SIGINT, signal.SIGTERM
STOPPING = "Stopping after this step. Ctrl-C once more stops at once, and saves nothing."


class Interruption(L.Callback):
    """Any rank may get the signal, and all stop after the same step.

    `request` is a file whose presence means the same, for ranks that no signal reaches.
    """

    def __init__(self, checkpoints: CheckpointSaver | None, request: Path | None = None) -> None:
        self.checkpoints = checkpoints
        self.request = request
        self._received = 0  # the number of the signal that this rank has had
        self._agreed = 0  # the number of the signal that any rank has had
        self._before: dict[signal.Signals, Any] = {}
        self._requeue_signal: signal.Signals | None = None

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Lightning leaves a signal that has a handler alone. Its own would save another checkpoint, in mid-step."""
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        if cluster is None and SLURMEnvironment.detect():  # a strategy for one device has no environment
            cluster = SLURMEnvironment()
        is_main_thread = threading.current_thread() is threading.main_thread()
        if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal and is_main_thread:
            self._requeue_signal = cluster.requeue_signal
            self._before_requeue = signal.signal(cluster.requeue_signal, self._receive)

    def close(self) -> None:
        """After the export, which the requeue signal does not cut short."""
        if self._requeue_signal:
            signal.signal(self._requeue_signal, self._before_requeue)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if threading.current_thread() is threading.main_thread() and not self._before:
            self._before = {number: signal.signal(number, self._receive) for number in SIGNALS}

    on_sanity_check_start = on_train_start

    def _receive(self, number: int, _: Any) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._received:
            terminal.note(STOPPING)
        self._received = number

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        self._agreed = self._received or (signal.SIGTERM if self.request and self.request.exists() else 0)
        if trainer.world_size > 1:
            own = torch.tensor(self._agreed, device=pl_module.device)
            self._agreed = int(trainer.strategy.reduce(own, reduce_op="max"))
        if is_stopping(trainer):  # the run is over anyway
            self._agreed = 0

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        """By now the last step has been logged, and validated if that was due."""
        if not self._agreed:
            return
        if self.checkpoints:
            self.checkpoints.save(trainer)
        trainer.strategy.barrier()
        if trainer.local_rank > 0 and type(trainer.strategy.cluster_environment) is LightningEnvironment:  # type: ignore[attr-defined]
            raise SystemExit(0)  # Lightning started this rank, and would answer another status by killing the first
        raise Interrupted(trainer.global_step, self._agreed, wants_requeue=self._agreed == self._requeue_signal)

    def _restore(self, *_: Any, **__: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        self._before = {}

    on_train_end = on_exception = _restore
