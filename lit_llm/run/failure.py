"""An error on one rank ends all ranks at once, with that rank's message and no other."""

import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import lightning as L
import torch.distributed as dist

from lit_llm import terminal
from lit_llm.compat.distributed import default_store
from lit_llm.errors import Interrupted, UserError

_KEY = "lit_llm/failure"
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_BE_HEARD = 3.0


class FailureWatch(L.Callback):
    """The first rank to fail leaves its message in the process group's store, where a thread on each rank looks.

    The others are by then waiting in a collective, from which only ending the process frees them.
    """

    def __init__(self) -> None:
        self._store: dist.Store | None = None
        self._ending = threading.Lock()
        self._over = threading.Event()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if trainer.world_size > 1 and self._store is None:
            self._rank = trainer.global_rank
            self._parent = os.getppid()
            self._children = getattr(trainer.strategy.launcher, "procs", [])
            self._is_child = trainer.local_rank > 0
            self._store = default_store()
            threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def others_waiting(self, trainer: L.Trainer) -> Iterator[None]:
        """Context for the first rank's work alone. A scheduler would end the job soon after another rank has left.

        They wait on the store, since a collective would time out during a long export.
        """
        if self._store is None:
            yield
            return
        key = trainer.strategy.broadcast(f"lit_llm/done/{uuid.uuid4().hex}")
        yield
        if trainer.is_global_zero:
            self._store.set(key, "yes")
        while not self._store.check([key]):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        trainer.strategy.barrier()

    def close(self) -> None:
        """The ranks have no more need of each other."""
        self._over.set()

    def fail(self, error: BaseException) -> None:
        """End every rank, if there are several."""
        if self._store is None or self._over.is_set() or isinstance(error, Interrupted):
            return
        is_mendable = isinstance(error, UserError | OSError)
        text = str(error) if is_mendable else "".join(traceback.format_exception(error))
        if not is_mendable:  # it may be only the echo of another rank's end
            time.sleep(2 * _SECONDS_BETWEEN_LOOKS)
        message = f"on rank {self._rank}: {text}"
        with self._ending, suppress(RuntimeError):  # the store goes with the first rank
            message = self._store.compare_set(_KEY, "", message).decode()
        self._end(message)

    def _watch(self) -> None:
        assert self._store is not None
        while not self._over.wait(_SECONDS_BETWEEN_LOOKS):
            if self._is_child and os.getppid() != self._parent:
                os._exit(1)
            try:
                if self._store.check([_KEY]):
                    self._end(self._store.get(_KEY).decode())
            except RuntimeError:  # the first rank has gone, and the store with it
                if not self._over.wait(_SECONDS_TO_BE_HEARD):
                    os._exit(1)
            for rank, child in enumerate(self._children, start=self._rank + 1):
                if (code := child.poll()) and code < 0:
                    self._end(f"rank {rank} was killed by {signal.Signals(-code).name}; was the machine out of memory?")

    def _end(self, message: str) -> NoReturn:
        with self._ending:
            if self._rank == 0:
                terminal.fail(message)
                # Lightning's observer shares this list, and would answer a child's death by killing this process.
                while self._children:
                    child = self._children.pop()
                    child.kill()
                    child.wait()
            sys.stdout.flush()
            # The first rank keeps the store up for other nodes; the others stay until it has spoken.
            time.sleep(2 * _SECONDS_BETWEEN_LOOKS if self._rank == 0 else _SECONDS_TO_BE_HEARD)
            os._exit(1)
