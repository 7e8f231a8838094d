"""The `tracking:` group of a config."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

from lit_llm.errors import UserError, require
from lit_llm.extras import require_package
from lit_llm.secrets import scrub_text
from lit_llm.storage import require_local

TITLES = {"trackio": "Trackio", "wandb": "Weights & Biases", "swanlab": "SwanLab"}
# By tracker, the variables that its users set in place of a setting of ours. The clients read their others themselves.
_VARIABLES = {
    "trackio": {"TRACKIO_PROJECT": "project"},
    "wandb": {"WANDB_PROJECT": "project", "WANDB_NAME": "name", "WANDB_DIR": "folder"},
    "swanlab": {
        "SWANLAB_PROJECT": "project",
        "SWANLAB_PROJ_NAME": "project",
        "SWANLAB_EXP_NAME": "name",
        "SWANLAB_LOG_DIR": "folder",
    },
}
RUN_ID_VARIABLES = {"wandb": "WANDB_RUN_ID", "swanlab": "SWANLAB_RUN_ID"}


@dataclass(frozen=True)
class TrackingOptions:
    """Where a run is recorded beside TensorBoard. A tracker that fails or hangs never holds training up.

    Attributes:
        trackio: Log to Trackio: on this machine, or to `trackio_space` or `trackio_url`.
        wandb: Log to Weights & Biases.
        swanlab: Log to SwanLab.
        csv: Write `metrics.csv` in the run folder, a row for each optimizer step.
        project: The project that the trackers file the run under. `WANDB_PROJECT` and its like replace the default.
        name: The run's name in the trackers. By default, the run folder's name.
        folder: Where the trackers keep their files. By default `tracking/` in the run folder, or Trackio's own.
        offline: Contact no server, and keep everything in files that can be synced later.
        trackio_space: A Hugging Face Space for Trackio, as `owner/name`. A new one is made private.
        trackio_url: A Trackio server of your own. Give its write token in TRACKIO_WRITE_TOKEN.
        metrics: Send the trackers metrics and sample answers.
        config: Send the trackers the config, without secrets.
        artifacts: Send the trackers the run's results when it ends: its config file, adapter and model.
        timeout: The seconds after which a silent tracker is reported, and the most to wait for it at the end.
        upload_timeout: The most seconds added to `timeout` for artifacts, which get a second for each megabyte.
    """

    trackio: bool = False
    wandb: bool = False
    swanlab: bool = False
    csv: bool = False
    project: str = "lit-llm"
    name: str | None = None
    folder: str | None = None
    offline: bool = False
    trackio_space: str | None = None
    trackio_url: str | None = None
    metrics: bool = True
    config: bool = True
    artifacts: bool = False
    timeout: float = 60.0
    upload_timeout: float = 3600.0

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"[^/\\#?%:]{1,100}", self.project) and self.project.strip(),
            f'tracking.project takes 1 to 100 characters, and none of / \\ # ? % : (it is "{self.project}")',
        )
        require(
            not self.swanlab or re.fullmatch(r"[\w+.-]+", self.project, re.ASCII),
            f'tracking.project: SwanLab takes only letters, digits and _ - + . (it is "{self.project}")',
        )
        require(self.name is None or self.name.strip(), "tracking.name is empty; leave it out for the run folder's")
        for setting in ("timeout", "upload_timeout"):
            require(0 < getattr(self, setting) <= 1e6, f"tracking.{setting} must be above 0, and at most 1e6 seconds")
        require(
            not self.trackers or self.metrics or self.config or self.artifacts,
            "tracking.metrics, config and artifacts are all false, so the trackers would get nothing",
        )
        require_local(self.folder, "tracking.folder")
        space = self.trackio_space
        url = self.trackio_url
        require(space is None or url is None, "set tracking.trackio_space or tracking.trackio_url, not both")
        require(
            self.trackio or (space is None and url is None),
            f"tracking.trackio_{'url' if space is None else 'space'} is set, but tracking.trackio is false",
        )
        if space is not None and not re.fullmatch(r"([\w.-]+/)?[\w.-]+", space):
            raise UserError(f'tracking.trackio_space must be owner/name, not "{scrub_text(space)}"')
        if url is not None and not re.match(r"https?://[^\s/]", url):
            raise UserError(f'tracking.trackio_url must start with http:// or https://, unlike "{scrub_text(url)}"')

    @property
    def trackers(self) -> list[str]:
        """The trackers that are switched on, by the names of their packages."""
        return [tracker for tracker in TITLES if getattr(self, tracker)]

    def for_tracker(self, tracker: str) -> Self:
        """With that tracker's variables in place of the settings that are at their defaults."""
        found: dict[str, Any] = {
            setting: os.environ[variable]
            for variable, setting in _VARIABLES[tracker].items()
            if os.environ.get(variable) and getattr(self, setting) == getattr(TrackingOptions, setting)
        }
        return replace(self, **found, swanlab=tracker == "swanlab")

    def check(self) -> None:
        """Refuse the options if this machine lacks a client, a write token or a usable folder."""
        for tracker in self.trackers:
            require_package(tracker, f"tracking.{tracker}")
            self.for_tracker(tracker)
        if self.trackio_url and not self.offline:
            require(
                os.environ.get("TRACKIO_WRITE_TOKEN") or "write_token" in parse_qs(urlsplit(self.trackio_url).query),
                "tracking.trackio_url needs the server's write token: set TRACKIO_WRITE_TOKEN",
            )
        if self.folder is not None:
            require(not Path(self.folder).expanduser().is_file(), f"tracking.folder: {self.folder} is a file")
