"""Training's end of the line to a `worker`. Only `wait` ever waits."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from lit_llm import terminal
from lit_llm.tracking.clients import Job
from lit_llm.tracking.options import TITLES


class Link:
    def __init__(self, job: Job) -> None:
        self._job, self._title = job, TITLES[job.tracker]
        self._outbox: SimpleQueue[str | None] = SimpleQueue()
        self._outbox.put(json.dumps(asdict(job), default=str))
        self._finished_at: float | None = None
        self._patience = job.options.timeout
        self._uploading = self._ended = False
        self._not_told = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lit_llm.tracking.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            text=True,
            start_new_session=True,  # out of Ctrl-C's reach
        )
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True)
        self._listener.start()
        threading.Thread(target=self._deliver, args=[self._process.stdin], daemon=True).start()

    def send(self, method: str, *arguments: Any) -> None:
        if not self._ended:
            self._outbox.put(json.dumps([method, *arguments], default=str))

    def upload(self, paths: list[Path]) -> None:
        self._uploading = True
        terminal.note(f"{self._title} gets {', '.join(path.name for path in paths)}")
        self.send("artifacts", *paths)

    def finish(self, succeeded: bool) -> None:
        if self._finished_at is None:
            self._finished_at = time.monotonic()
            self.send("finish", succeeded)

    def wait(self) -> None:
        """After `finish`, give the worker its time, and then end it."""
        assert self._finished_at is not None
        try:
            while self._listener.is_alive() and time.monotonic() < self._finished_at + self._patience:
                self._listener.join(0.1)
            if self._listener.is_alive() and self._uploading:
                self._lost_artifacts(f"it did not finish in {self._patience:.0f} s")
            elif self._listener.is_alive():
                self._trouble(f"it did not finish in {self._patience:g} s, and may lack the last steps")
        finally:
            self._ended = True
            self._process.kill()
            self._outbox.put(None)

    def _deliver(self, pipe: IO[str]) -> None:
        with suppress(OSError), pipe:  # the listener tells of a worker that is gone
            for line in iter(self._outbox.get, None):
                print(line, file=pipe, flush=True)

    def _listen(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                with suppress(ValueError):  # whatever the interpreter printed as it started
                    self._take(*json.loads(line))
        if (code := self._process.wait()) and not self._ended:
            self._trouble(f"its process ended with code {code}")
        self._ended = True

    def _take(self, kind: str, value: Any) -> None:
        match kind:
            case "place":
                terminal.note(f"{self._title}: {value}")
            case "patience":
                self._patience += value
            case "trouble":
                self._trouble(value)
            case "lost_artifacts":
                self._lost_artifacts(value)

    def _trouble(self, reason: str) -> None:
        if self._not_told.acquire(blocking=False):
            terminal.warn(f"{self._title}: {reason.rstrip('.')}. Training is not affected; see {self._job.log}")

    def _lost_artifacts(self, reason: str) -> None:
        self._not_told.acquire(blocking=False)
        terminal.warn(f"{self._title} may lack the artifacts: {reason.rstrip('.')}. They are in the run folder.")
