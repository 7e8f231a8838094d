"""A Lightning logger for Trackio, Weights & Biases or SwanLab."""

import json
import uuid
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lit_llm import terminal
from lit_llm.errors import first_line, require
from lit_llm.options import as_options
from lit_llm.secrets import scrub_config, scrub_text
from lit_llm.storage import atomically
from lit_llm.tracking.base import RunLogger
from lit_llm.tracking.clients import Job
from lit_llm.tracking.link import Link
from lit_llm.tracking.options import TITLES, TrackingOptions


class TrackerLogger(RunLogger):
    """Hands everything to a process of its own, and never waits for it until `close`.

    The tracker's run outlasts `Trainer.fit`, so that it can be given results. It ends at `close`, or with Python.
    """

    def __init__(
        self,
        tracker: str,
        folder: str | Path,
        options: TrackingOptions | None = None,
        config: Mapping[str, Any] | None = None,
        resumed_at: int | None = None,
    ) -> None:
        """Check the options. The tracker is first contacted when a Trainer starts.

        Args:
            tracker: `trackio`, `wandb` or `swanlab`.
            folder: The run folder, which remembers the tracker's run.
            options: The project, the run's name and what is sent.
            config: The settings to record.
            resumed_at: The steps done already; 0 starts a new run. By default, the Trainer's checkpoint decides.
        """
        super().__init__(folder, resumed_at)
        require(tracker in TITLES, f'there is no tracker "{tracker}"; the trackers are {", ".join(TITLES)}')
        self.tracker = tracker
        switched_on: dict[str, Any] = {tracker: True}
        self.options = replace(as_options(TrackingOptions, options, "options"), **switched_on)
        self.options.check()
        self._config = self._recordable(config or {})
        self._new_id = uuid.uuid4().hex[:12]
        self._link: Link | None = None
        self._succeeded, self._unusable = True, False

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        super().log_graph(model)
        self._connected()

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *_: Any, **__: Any) -> None:
        values = self._recordable(vars(params) if isinstance(params, Namespace) else params)
        self._config |= values
        if values and self._link:
            self._link.send("config", values)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.options.metrics and (link := self._connected()):
            link.send("metrics", {tag: float(value) for tag, value in metrics.items()}, step)

    @rank_zero_only
    def log_text(self, tag: str, text: str, step: int) -> None:
        if self.options.metrics and (link := self._connected()):
            link.send("text", tag, text.encode(errors="replace").decode(), step)

    @rank_zero_only
    def log_artifacts(self, paths: Iterable[str | Path]) -> None:
        """Start to send those of these files and folders that exist, if the options ask for artifacts."""
        found = [path for path in (Path(one).absolute() for one in paths) if path.exists()]
        if self.options.artifacts and found and (link := self._connected()):
            link.upload(found)

    def finalize(self, status: str) -> None:
        self._succeeded = status != "failed"

    def finish(self, succeeded: bool = True) -> None:
        """Ask the tracker to end the run, without waiting for it."""
        if self._link:
            self._link.finish(succeeded and self._succeeded)

    def close(self, succeeded: bool = True) -> None:
        """End the run, and wait until all is sent, for as long as the options allow."""
        self.finish(succeeded)
        link, self._link = self._link, None
        if link:
            link.wait()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_link": None}

    def _recordable(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return scrub_config(_plain(config)) if self.options.config else {}

    def _connected(self) -> Link | None:
        if self._link is None and not self._unusable:
            try:
                self._link = Link(self._job())
            except OSError as error:
                self._unusable = True
                terminal.warn(f"{TITLES[self.tracker]} could not be started: {first_line(error)}")
            else:
                Finalize(None, self.close, exitpriority=0)  # unlike atexit, it also runs in a spawned rank
        return self._link

    def _job(self) -> Job:
        home = self.folder / "tracking"
        record = home / f"{self.tracker}.json"
        try:
            saved = json.loads(record.read_text(encoding="utf-8"))
            run_id, label = saved["id"], saved["label"]
            resumes = self.resumed_at != 0 or run_id == self._new_id
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            resumes = False
        if not resumes:
            run_id, label = self._new_id, self.folder.resolve().name or "run"
            with atomically(record) as path:
                path.write_text(json.dumps({"id": run_id, "label": label}), encoding="utf-8")
        return Job(self.tracker, self.options, home, run_id, label, resumes, self._config)


def _plain(value: Any) -> Any:
    """`value` as JSON can hold it. An object's description may spell out the token that it was given."""
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    return value if isinstance(value, str | int | float | None) else scrub_text(str(value))
