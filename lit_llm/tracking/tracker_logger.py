"""A Lightning logger for Trackio, Weights & Biases and SwanLab, and training's handle on each tracker's `worker`."""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
import uuid
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from lit_llm import terminal
from lit_llm.errors import first_line
from lit_llm.secrets import scrub_config, scrub_text
from lit_llm.storage import atomically
from lit_llm.tracking.base import RunLogger
from lit_llm.tracking.options import RUN_ID_VARIABLES, TITLES, TrackingOptions
from lit_llm.tracking.worker import Job


class TrackerLogger(RunLogger):
    """Sends everything to one worker process for each tracker. Only `close` waits for the workers.

    The trackers' runs outlast `Trainer.fit`, so that they can take the results. They end at `close`, or with Python.
    """

    def __init__(
        self, options: TrackingOptions, folder: str | Path, config: Mapping[str, Any], resumed_at: int | None
    ) -> None:
        super().__init__(folder, resumed_at)
        self.options = options
        self._config = self._recordable(config)
        self._new_id = uuid.uuid4().hex[:12]
        self._workers: list[WorkerProcess] | None = None
        self._succeeded = True

    @rank_zero_only
    def log_graph(self, model: nn.Module, input_array: Any = None) -> None:
        super().log_graph(model)
        self._started_workers()

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *_: Any, **__: Any) -> None:
        values = self._recordable(vars(params) if isinstance(params, Namespace) else params)
        self._config |= values
        if values and self._workers:
            self._send("log_config", values)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.options.metrics:
            self._send("log_metrics", {tag: float(value) for tag, value in metrics.items()}, step)

    @rank_zero_only
    def log_text(self, tag: str, text: str, step: int) -> None:
        if self.options.metrics:
            self._send("log_text", tag, text.encode(errors="replace").decode(), step)

    @rank_zero_only
    def log_artifacts(self, paths: list[Path]) -> None:
        if self.options.artifacts and paths:
            for worker in self._started_workers():
                worker.upload(paths)

    def finalize(self, status: str) -> None:
        self._succeeded = status != "failed"

    def close(self, succeeded: bool = True) -> None:
        workers = self._workers or []
        self._workers = None
        start = time.monotonic()
        with ExitStack() as waits:  # every worker is ended, also after Ctrl-C
            for worker in workers:
                worker.send("finish", succeeded and self._succeeded)
                waits.callback(worker.wait, start)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def _recordable(self, config: Mapping[str, Any]) -> dict[str, Any]:
        # The trip through JSON turns an enum or a NumPy float into a plain value, which needs no import in the worker.
        return scrub_config(json.loads(json.dumps(_plain(config)))) if self.options.config else {}

    def _send(self, method: str, *arguments: Any) -> None:
        for worker in self._started_workers():
            worker.send(method, *arguments)

    def _started_workers(self) -> list["WorkerProcess"]:
        if self._workers is None:
            self._workers = []
            Finalize(None, self.close, exitpriority=0)  # unlike atexit, Finalize also runs in a spawned rank
            for tracker in self.options.trackers:
                try:
                    self._workers.append(WorkerProcess(self._job(tracker)))
                except OSError as error:
                    terminal.warn(f"{TITLES[tracker]} could not be started: {first_line(error)}")
        return self._workers

    def _job(self, tracker: str) -> Job:
        """The run whose id the run folder holds if training resumes, and otherwise a new run."""
        home = self.folder / "tracking"
        id_file = home / f"{tracker}.json"
        options = self.options.for_tracker(tracker)
        try:
            saved = json.loads(id_file.read_text(encoding="utf-8"))
            run = {"id": saved["id"], "label": saved["label"]}
            project = saved.get("project", self.options.project)
            resumes = self.resumed_at != 0 or run["id"] == self._new_id
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            resumes = False
        if not resumes:
            given_id = os.environ.get(RUN_ID_VARIABLES.get(tracker, ""))
            run = {"id": given_id or self._new_id, "label": self.folder.resolve().name or "run"}
            with atomically(id_file) as path:
                path.write_text(json.dumps(run | {"project": options.project}), encoding="utf-8")
        elif self.options.project == TrackingOptions.project:  # a run stays in its project, whatever shell resumes it
            options = replace(options, project=project)
        folder = Path(options.folder or home).expanduser().absolute()
        log_file = id_file.with_suffix(".log")
        return Job(tracker, options, folder, log_file, resumes=resumes, config=self._config, **run)


def _plain(value: Any) -> Any:
    """`value` as JSON can hold it. An object's `str` may show the token that the object was given."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else scrub_text(str(value))


class WorkerProcess:
    """Starts a worker, sends it calls and shows its reports. Threads serve both pipes, so only `wait` blocks."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._title = TITLES[job.tracker]
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(pickle.dumps(job))
        self._timeout = job.options.timeout
        self._is_uploading = False
        self._has_ended = False
        self._first_warning = threading.Lock()  # the thread that acquires it gives the one warning
        # Not multiprocessing, whose child would import the user's script and torch, and get the command line.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from lit_llm.tracking.worker import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C does not reach the worker
        )
        self._reader = threading.Thread(target=self._read_reports, args=[self._process.stdout], daemon=True)
        self._reader.start()
        threading.Thread(target=self._write_calls, args=[self._process.stdin], daemon=True).start()

    def send(self, method: str, *arguments: Any) -> None:
        if not self._has_ended:
            self._outbox.put(pickle.dumps((method, arguments)))

    def upload(self, paths: list[Path]) -> None:
        self._is_uploading = True
        terminal.note(f"{self._title} gets {', '.join(path.name for path in paths)}")
        self.send("log_artifact", *paths)

    def wait(self, start: float) -> None:
        """Wait for the worker to exit. Kill it when the timeout, counted from `start`, is over."""
        try:
            while self._reader.is_alive() and time.monotonic() < start + self._timeout:
                self._reader.join(0.1)
            if self._reader.is_alive() and self._is_uploading:
                self._warn_of_artifacts(f"it did not finish in {self._timeout:.0f} s")
            elif self._reader.is_alive():
                self._warn_once(f"it did not finish in {self._timeout:g} s, and may lack the last steps")
        finally:
            self._has_ended = True
            self._process.kill()
            self._outbox.put(None)

    def _write_calls(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # `_read_reports` warns of a worker that has died
            for message in iter(self._outbox.get, None):
                pipe.write(message)
                pipe.flush()

    def _read_reports(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with suppress(ValueError):  # the interpreter may print other lines as it starts
                    self._handle_report(json.loads(line))
        code = self._process.wait()
        if code and not self._has_ended:
            self._warn_once(f"its process ended with code {code}")
        self._has_ended = True

    def _handle_report(self, report: list[str]) -> None:
        match report:
            case ["location", location]:
                terminal.note(f"{self._title}: {location}")
            case ["upload_seconds", seconds]:
                self._timeout += float(seconds)
            case ["error", reason]:
                self._warn_once(reason)
            case ["upload_error", reason]:
                self._warn_of_artifacts(reason)

    def _warn_once(self, reason: str) -> None:
        if self._first_warning.acquire(blocking=False):
            terminal.warn(f"{self._title}: {reason.rstrip('.')}. Training is not affected; see {self._job.log_file}")

    def _warn_of_artifacts(self, reason: str) -> None:
        self._first_warning.acquire(blocking=False)
        terminal.warn(f"{self._title} may lack the artifacts: {reason.rstrip('.')}. They are in the run folder.")
