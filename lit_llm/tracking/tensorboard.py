"""A run's TensorBoard logger, which a kill, a refused start and a full disk all leave in good order."""

import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from lit_llm import terminal
from lit_llm.compat.tensorboard import RedirectedWriter
from lit_llm.errors import first_line


class Board(TensorBoardLogger):
    """Flushes at every step. TensorBoard is told to drop the points that earlier starts logged from `purge_step` on."""

    def __init__(self, folder: Path, purge_step: int | None = None) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)
        self._events = _EventFile(folder, purge_step)
        self._writer: SummaryWriter | None = None

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        self._writer = self._writer or RedirectedWriter(self._events)
        return self._writer

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        self._events.flush()

    @rank_zero_only
    def log_settings(self, settings: Mapping[str, bool | float | str], step: int) -> None:
        """For the HParams view. With no list of columns, it shows every setting and curve that any run has."""
        summary = hparams_pb(settings, trial_id=str(self._events.folder.parent))
        self._events.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def save(self) -> None:
        if self.hparams:
            with suppress(OSError):  # the event file warns of a full disk
                super().save()

    def finalize(self, status: str) -> None:
        self._events.close()
        self.save()


class _EventFile:
    """Opens with the first event. After a failed write it says so once, and takes no more."""

    def __init__(self, folder: Path, purge_step: int | None) -> None:
        self.folder = folder
        self._purge_step = purge_step
        self._records: Any = None
        self._has_failed = False

    def get_logdir(self) -> str:
        return str(self.folder)

    def add_event(self, event: Event) -> None:
        if self._has_failed:
            return
        try:
            if self._records is None:
                self._open()
            self._records.write(event.SerializeToString())
        except OSError as error:
            self._fail(error)

    def flush(self) -> None:
        try:
            if self._records is not None:
                self._records.flush()
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        self.flush()
        self._drop_file()

    def _open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        now = time.time()
        path = self.folder / f"events.out.tfevents.{now:.6f}.{socket.gethostname()}"
        self._records = RecordWriter(path.open("wb"))
        self._records.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        if self._purge_step is not None:
            restart = Event(wall_time=now, step=self._purge_step, session_log=SessionLog(status=SessionLog.START))
            self._records.write(restart.SerializeToString())
        self._purge_step = None

    def _fail(self, error: OSError) -> None:
        self._has_failed = True
        self._drop_file()
        terminal.warn(f"the curves in {self.folder} end here ({first_line(error)}); training and saving go on")

    def _drop_file(self) -> None:
        if self._records is not None:
            with suppress(OSError):  # closing flushes once more
                self._records.close()
        self._records = None
