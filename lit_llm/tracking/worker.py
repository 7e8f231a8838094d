"""The worker: the process in which a tracker's client runs, and the three clients behind one interface.

Clients block, print, take over signals and record the command line. In the worker none of that touches training,
and a client that hangs can be killed. Standard input brings a pickled `Job` and then pickled calls. Standard output
takes reports, as lines of JSON.
"""

import glob
import html
import io
import json
import os
import pickle
import re
import shlex
import signal
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, ClassVar, TextIO

from lit_llm.compat.trackers import trackio_has_unsent_metrics, trackio_next_step, wandb_metadata_off
from lit_llm.errors import first_line
from lit_llm.export.markdown import fenced
from lit_llm.secrets import scrub_text
from lit_llm.tracking.options import TrackingOptions

_BYTES_PER_SECOND = 1e6  # the slowest upload that training waits for


@dataclass(frozen=True)
class Job:
    """One run at one tracker. `folder` takes the client's files, and `label` is the run folder's name."""

    tracker: str
    options: TrackingOptions
    folder: Path
    log_file: Path
    id: str
    label: str
    resumes: bool
    config: dict[str, Any]

    def artifact_name(self, path: Path) -> str:
        return re.sub(r"[^\w.-]", "-", f"{path.name}-{self.id}", flags=re.ASCII)


@dataclass
class Client(ABC):
    """A tracker's client library. `on_error` takes the errors that the library does not raise."""

    # Clients retry in the background and raise nothing, so an outage shows only in what they print.
    outage_pattern: ClassVar[re.Pattern[str]]
    job: Job
    on_error: Callable[[str], None]
    run: Any = None

    @abstractmethod
    def start(self, options: TrackingOptions) -> str | None:
        """Start or resume the tracker's run, and say where the user can see it."""

    def log_config(self, values: dict[str, Any]) -> None:
        self.run.config.update(values)

    def log_metrics(self, values: dict[str, Any], step: int | None) -> None:
        self.run.log(values, step=step)

    @abstractmethod
    def log_text(self, tag: str, text: str, step: int) -> None: ...

    @abstractmethod
    def log_artifact(self, path: Path) -> None: ...

    @abstractmethod
    def finish(self, succeeded: bool) -> None: ...


class Trackio(Client):
    outage_pattern = re.compile(r"Warning: \W*(.*(?:[Cc]ould not|failed).*)")

    def start(self, options: TrackingOptions) -> str | None:
        job = self.job
        space = os.environ.pop("TRACKIO_SPACE_ID", None)
        url = os.environ.pop("TRACKIO_SERVER_URL", None)
        if options.offline:
            space = url = None
        elif options.trackio_space or options.trackio_url:
            space = options.trackio_space
            url = options.trackio_url
        if options.folder:
            os.environ["TRACKIO_DIR"] = str(job.folder)
        if not space:
            os.environ["HF_HUB_OFFLINE"] = "1"  # otherwise Trackio asks the Hub for the user's name
        os.environ["TRACKIO_RECORD_PROVENANCE"] = "0"  # the record would describe the worker, not training
        import trackio

        self.run = trackio.init(
            project=options.project,
            name=options.name or f"{job.label}-{job.id[:6]}",  # Trackio finds a run by its name alone
            space_id=space,
            server_url=url,
            private=True,
            config={key.lstrip("_"): value for key, value in job.config.items()},
            resume="allow" if job.resumes else "never",
            capture_console=False,
        )
        self._stored_steps = range(trackio_next_step(self.run))
        if not options.metrics:
            self.log_metrics({}, 0)  # Trackio stores the config with the first row
        if space:
            return f"https://huggingface.co/spaces/{space}"
        variable = f"TRACKIO_DIR={shlex.quote(str(job.folder))} " if options.folder else ""
        return url or f"see the run with {variable}trackio show --project {shlex.quote(options.project)}"

    def log_metrics(self, values: dict[str, Any], step: int | None) -> None:
        # Unlike the other trackers, Trackio would keep a second point for a step that a resumed run repeats.
        if step not in self._stored_steps:
            self.run.log(values, step=step)
        if trackio_has_unsent_metrics(self.run):
            self.on_error("its server does not take the metrics, which are kept and sent when it does")

    def log_text(self, tag: str, text: str, step: int) -> None:
        import trackio

        self.log_metrics({tag: trackio.Markdown(fenced(text, ""))}, step)

    def log_artifact(self, path: Path) -> None:
        self.run.log_artifact(path, name=self.job.artifact_name(path), type=_artifact_type(path))

    def finish(self, succeeded: bool) -> None:
        self.run.finish()


class Wandb(Client):
    outage_pattern = re.compile(r"wandb: (?:ERROR (.*)|(.*(?:retrying request|retry loop).*))")

    def start(self, options: TrackingOptions) -> str | None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        job = self.job
        job.folder.mkdir(parents=True, exist_ok=True)
        # A git remote's address may hold a token, and the rest would describe the worker.
        settings = wandb_metadata_off(options.offline)
        settings.update(disable_git=True, console="off", save_code=False)
        if options.offline:
            settings["mode"] = "offline"
            wandb.teardown()  # a start that failed online still holds the run id
        self.run = wandb.init(
            project=options.project,
            name=options.name or job.label,
            id=job.id,
            resume="allow",
            dir=job.folder,
            config=job.config,
            settings=wandb.Settings(init_timeout=options.timeout / 2, **settings),
        )
        return _sync_hint("wandb", self.run.settings.sync_dir) if self.run.offline else self.run.url

    def log_config(self, values: dict[str, Any]) -> None:
        self.run.config.update(values, allow_val_change=True)

    def log_text(self, tag: str, text: str, step: int) -> None:
        import wandb

        page = f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        self.log_metrics({tag: wandb.Html(page, data_is_not_path=True)}, step)

    def log_artifact(self, path: Path) -> None:
        import wandb

        artifact = wandb.Artifact(self.job.artifact_name(path), type=_artifact_type(path))
        # By default wandb makes two more copies of every file.
        if path.is_dir():
            artifact.add_dir(str(path), skip_cache=True, policy="immutable")
        else:
            artifact.add_file(str(path), skip_cache=True, policy="immutable")
        self.run.log_artifact(artifact)

    def finish(self, succeeded: bool) -> None:
        self.run.finish(exit_code=0 if succeeded else 1)


class Swanlab(Client):
    outage_pattern = re.compile(r"(?:WARNING|ERROR).*? - (.*(?:unavailable|[Uu]pload|[Nn]etwork).*)")

    def start(self, options: TrackingOptions) -> str | None:
        import swanlab

        job = self.job
        self.run = swanlab.init(
            project=options.project,
            name=options.name or job.label,
            id=job.id,
            resume="allow",
            log_dir=str(job.folder / "swanlab"),
            mode="offline" if options.offline else None,
            config=job.config,
            settings=swanlab.Settings(
                interactive=False,
                terminal=swanlab.Settings.Terminal(proxy_type="none"),
                probe=swanlab.Settings.Probe(git=False, runtime=False, requirements=False),
            ),
        )
        return self.run.url if self.run.mode == "online" else _sync_hint("swanlab", self.run.dir)

    def log_text(self, tag: str, text: str, step: int) -> None:
        self.run.log_text(key=tag, data=text, step=step)

    def log_artifact(self, path: Path) -> None:
        # `save` takes a glob pattern, and at most 100 files.
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            self.run.save(glob.escape(str(file)), base_path=path.parent, policy="now")

    def finish(self, succeeded: bool) -> None:
        self.run.finish(state="success" if succeeded else "aborted")


CLIENTS: dict[str, type[Client]] = {"trackio": Trackio, "wandb": Wandb, "swanlab": Swanlab}


def _sync_hint(program: str, folder: str | Path) -> str:
    return f"recording offline; send the run with {program} sync {shlex.quote(str(folder))}"


def _artifact_type(path: Path) -> str:
    return "model" if path.is_dir() else "file"


class Worker:
    """Makes training's calls on a client, and reports to training what goes wrong."""

    def __init__(self, job: Job, reports: TextIO) -> None:
        self.job = job
        self._reports = reports
        self._calls: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()  # a `Client` method, its arguments
        self._last_error = ""

    def receive(self, pipe: BinaryIO) -> None:
        """Queue training's calls. If training is killed, finish the run as failed, and exit within the timeout."""
        with suppress(EOFError, pickle.UnpicklingError):  # the last call may be cut short
            while True:
                self._calls.put(pickle.load(pipe))
        self._calls.put(("finish", (False,)))
        time.sleep(self.job.options.timeout)
        os._exit(1)

    def serve(self) -> None:
        options = self.job.options
        client = self._start(options)
        if client is None and not options.offline:
            client = self._start(replace(options, offline=True))
        method = None
        while client is not None and method != "finish":
            method, arguments = self._calls.get()
            if method == "log_artifact":
                self._upload(client, arguments)
            else:
                with self._reporting_errors():
                    getattr(client, method)(*arguments)

    def report_error(self, reason: str) -> None:
        self._report("error", reason)

    def _start(self, options: TrackingOptions) -> Client | None:
        with self._reporting_errors():
            client = CLIENTS[self.job.tracker](self.job, self.report_error)
            self._report("location", client.start(options) or "switched off by its own settings")
            return client
        return None

    def _upload(self, client: Client, paths: tuple[Path, ...]) -> None:
        try:
            size = sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")))
            self._report("upload_seconds", str(min(size / _BYTES_PER_SECOND, self.job.options.upload_timeout)))
            for path in paths:
                client.log_artifact(path)
        except Exception as error:
            traceback.print_exc()
            self._report("upload_error", first_line(error))

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Report a call that fails or hangs. Later calls are still made, since an outage may end."""
        timeout = self.job.options.timeout
        alarm = threading.Timer(timeout, self.report_error, [f"it has not answered for {timeout:g} s"])
        alarm.start()
        try:
            yield
        except Exception as error:
            self.report_error(first_line(error))
            if first_line(error) != self._last_error:
                traceback.print_exc()
            self._last_error = first_line(error)
        finally:
            alarm.cancel()

    def _report(self, kind: str, text: str) -> None:
        with suppress(OSError):  # training has ended
            self._reports.write(json.dumps([kind, scrub_text(text)]) + "\n")


class StderrFilter(io.TextIOWrapper):
    """Writes what a client prints to the client's log file, without secrets, and reports messages of an outage."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.job.log_file.open("ab"), encoding="utf-8", errors="replace", line_buffering=True)
        self._worker = worker

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # click tries bytes, to learn what kind of stream it has
            raise TypeError(f"write() takes str, not {type(text).__name__}")
        outage = CLIENTS[self._worker.job.tracker].outage_pattern.search(text)
        if outage:
            self._worker.report_error(outage[outage.lastindex or 0].strip())
        with suppress(OSError):
            super().write(scrub_text(text))
        return len(text)


def main() -> None:
    # A scheduler signals all of a job's processes. Training then saves a checkpoint, and says when to finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # Keep both pipes out of reach of the client and of the programs that it starts.
    calls = os.fdopen(os.dup(0), "rb")
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    devnull = os.open(os.devnull, os.O_RDWR)
    os.dup2(devnull, 0)
    os.dup2(devnull, 1)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ["COLUMNS"] = "10000"  # so that no client wraps an error message, or a token, over two lines

    worker = Worker(pickle.load(calls), reports)
    sys.stdout = sys.stderr = StderrFilter(worker)
    threading.Thread(target=worker.receive, args=[calls], daemon=True).start()
    worker.serve()
