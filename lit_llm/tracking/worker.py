"""The process in which a tracker's client runs.

Clients block, print, take over signals and record the command line. Here none of that touches training, and one
that hangs can be ended. Standard input brings a `Job` and then calls, and standard output takes reports, all as
lines of JSON.
"""

import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

from lit_llm.errors import first_line
from lit_llm.secrets import scrub_text
from lit_llm.tracking.clients import CLIENTS, Client, Job
from lit_llm.tracking.options import TrackingOptions

_BYTES_PER_SECOND = 1e6  # the slowest upload that is waited for


class Worker:
    def __init__(self, job: Job, reports: TextIO) -> None:
        self.job, self._reports = job, reports
        self._calls: SimpleQueue[list[Any]] = SimpleQueue()
        self._troubled, self._last_error = False, ""

    def receive(self, lines: TextIO) -> None:
        """Queue the calls. If training is killed, close the run with what has come, and do not outlive it long."""
        with suppress(json.JSONDecodeError):  # a last line that was cut short
            for line in lines:
                self._calls.put(json.loads(line))
        self._calls.put(["finish", False])
        time.sleep(self.job.options.timeout)
        os._exit(1)

    def serve(self) -> None:
        client = self._start(self.job)
        if client is None and not self.job.options.offline:
            client = self._start(replace(self.job, options=replace(self.job.options, offline=True)))
        method = None
        while client is not None and method != "finish":
            method, *arguments = self._calls.get()
            if method == "artifacts":
                self._upload(client, [Path(path) for path in arguments])
            else:
                with self._watched():
                    getattr(client, method)(*arguments)

    def trouble(self, reason: str) -> None:
        if not self._troubled:
            self._troubled = True
            self._report("trouble", scrub_text(reason))

    def _start(self, job: Job) -> Client | None:
        with self._watched():
            client = CLIENTS[job.tracker](job, self.trouble)
            self._report("place", scrub_text(client.place or "switched off by its own settings"))
            return client
        return None

    def _upload(self, client: Client, paths: list[Path]) -> None:
        try:
            size = sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")))
            self._report("patience", min(size / _BYTES_PER_SECOND, self.job.options.upload_timeout))
            for path in paths:
                client.artifact(path)
        except Exception as error:
            traceback.print_exc()
            self._report("lost_artifacts", scrub_text(first_line(error)))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Report a call that fails or hangs. The calls after it are still made, as outages end."""
        timeout = self.job.options.timeout
        alarm = threading.Timer(timeout, self.trouble, [f"it has not answered for {timeout:g} s"])
        alarm.start()
        try:
            yield
        except Exception as error:
            self.trouble(reason := first_line(error))
            if reason != self._last_error:
                self._last_error = reason
                traceback.print_exc()
        finally:
            alarm.cancel()

    def _report(self, kind: str, value: Any) -> None:
        with suppress(OSError):  # training is gone
            self._reports.write(json.dumps([kind, value]) + "\n")


class Chatter(io.TextIOWrapper):
    """Takes what a client prints: to its log, without secrets, and to the worker if it tells of an outage."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.job.log.open("ab"), encoding="utf-8", errors="replace", line_buffering=True)
        self._worker = worker

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # click tries bytes, to learn what kind of stream it has
            raise TypeError(f"write() takes str, not {type(text).__name__}")
        if found := CLIENTS[self._worker.job.tracker].complaint.search(text):
            self._worker.trouble(found[found.lastindex or 0].strip())
        with suppress(OSError):
            super().write(scrub_text(text))
        return len(text)


def main() -> None:
    # A scheduler signals all of a job's processes. Training then saves, and says when to finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    lines, reports = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["COLUMNS"] = "10000"  # so that no client wraps a complaint, or a token, over two lines

    given = json.loads(lines.readline())
    job = Job(**given | {"options": TrackingOptions(**given["options"]), "home": Path(given["home"])})
    worker = Worker(job, reports)
    sys.stdout = sys.stderr = Chatter(worker)
    threading.Thread(target=worker.receive, args=[lines], daemon=True).start()
    worker.serve()


if __name__ == "__main__":
    main()
