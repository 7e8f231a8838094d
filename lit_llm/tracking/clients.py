"""The trackers' own clients behind one interface. They run only in `worker`, whose environment is theirs to change."""

import glob
import html
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lit_llm.export.markdown import fenced
from lit_llm.tracking.options import TrackingOptions


@dataclass(frozen=True)
class Job:
    """One run at one tracker. `home` is the run folder's `tracking/`, and `label` is that run folder's name."""

    tracker: str
    options: TrackingOptions
    home: Path
    id: str
    label: str
    resumes: bool
    config: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path(self.options.folder).expanduser().absolute() if self.options.folder else self.home

    @property
    def log(self) -> Path:
        return self.home / f"{self.tracker}.log"

    def artifact_name(self, path: Path) -> str:
        return re.sub(r"[^\w.-]", "-", f"{path.name}-{self.id}", flags=re.ASCII)


class Client(ABC):
    """Starts its run when it is made. `place` says where to see that run, and `trouble` takes news of an outage."""

    # Clients retry in the background and raise nothing, so an outage shows only in what they print.
    complaint: ClassVar[re.Pattern[str]]
    run: Any
    place: str

    def __init__(self, job: Job, trouble: Callable[[str], None]) -> None:
        self.job, self.trouble = job, trouble
        self.start(job.options)

    @abstractmethod
    def start(self, options: TrackingOptions) -> None: ...

    def config(self, values: dict[str, Any]) -> None:
        self.run.config.update(values)

    def metrics(self, values: dict[str, Any], step: int | None) -> None:
        self.run.log(values, step=step)

    @abstractmethod
    def text(self, tag: str, text: str, step: int) -> None: ...

    @abstractmethod
    def artifact(self, path: Path) -> None: ...

    @abstractmethod
    def finish(self, succeeded: bool) -> None: ...


class Trackio(Client):
    complaint = re.compile(r"Warning: \W*(.*(?:[Cc]ould not|failed).*)")

    def start(self, options: TrackingOptions) -> None:
        job, space, url = self.job, options.trackio_space, options.trackio_url
        inherited = os.environ.pop("TRACKIO_SPACE_ID", None), os.environ.pop("TRACKIO_SERVER_URL", None)
        space, url = (None, None) if options.offline else (space, url) if space or url else inherited
        if options.folder:
            os.environ["TRACKIO_DIR"] = str(job.folder)
        if not space:
            os.environ["HF_HUB_OFFLINE"] = "1"  # or it asks the hub for the user's name
        os.environ["TRACKIO_RECORD_PROVENANCE"] = "0"  # which would describe the worker
        import trackio

        self.run = trackio.init(
            project=options.project,
            name=options.name or f"{job.label}-{job.id[:6]}",  # it knows a run by its name alone
            space_id=space,
            server_url=url,
            private=True,
            config={key.lstrip("_"): value for key, value in job.config.items()},
            resume="allow" if job.resumes else "never",
            capture_console=False,
        )
        self._held = range(getattr(self.run, "_next_step", 0))
        setting = f"TRACKIO_DIR={shlex.quote(str(job.folder))} " if options.folder else ""
        local = f"see the run with {setting}trackio show --project {shlex.quote(options.project)}"
        self.place = f"https://huggingface.co/spaces/{space}" if space else url or local
        if not options.metrics:
            self.metrics({}, 0)  # it stores the config with the first row

    def metrics(self, values: dict[str, Any], step: int | None) -> None:
        # Unlike the others, it would keep a second point for a step that a resumed run does again.
        if step is None or step not in self._held:
            self.run.log(values, step=step)
        if getattr(self.run, "_has_local_buffer", False):
            self.trouble("its server does not take the metrics, which are kept and sent when it does")

    def text(self, tag: str, text: str, step: int) -> None:
        import trackio

        self.metrics({tag: trackio.Markdown(fenced(text, ""))}, step)

    def artifact(self, path: Path) -> None:
        self.run.log_artifact(path, name=self.job.artifact_name(path), type=_kind(path))

    def finish(self, succeeded: bool) -> None:
        self.run.finish()


class Wandb(Client):
    complaint = re.compile(r"wandb: (?:ERROR (.*)|(.*(?:retrying request|retry loop).*))")

    def start(self, options: TrackingOptions) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        job = self.job
        job.folder.mkdir(parents=True, exist_ok=True)
        # A git remote's address may hold a token, and the rest would describe the worker.
        private: dict[str, Any] = {"disable_git": True, "x_disable_meta": True, "console": "off", "save_code": False}
        if options.offline:
            private |= {"mode": "offline", "x_disable_machine_info": True}  # for which it may ask a cloud host
            wandb.teardown()  # a start that failed online keeps its hold on the id
        self.run = wandb.init(
            project=options.project,
            name=options.name or job.label,
            id=job.id,
            resume="allow",
            dir=job.folder,
            config=job.config,
            settings=wandb.Settings(init_timeout=options.timeout / 2, **private),
        )
        self.place = _to_sync("wandb", self.run.settings.sync_dir) if self.run.offline else self.run.url

    def config(self, values: dict[str, Any]) -> None:
        self.run.config.update(values, allow_val_change=True)

    def text(self, tag: str, text: str, step: int) -> None:
        import wandb

        page = f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        self.metrics({tag: wandb.Html(page, data_is_not_path=True)}, step)

    def artifact(self, path: Path) -> None:
        import wandb

        artifact = wandb.Artifact(self.job.artifact_name(path), type=_kind(path))
        # By default it makes two more copies of every file.
        if path.is_dir():
            artifact.add_dir(str(path), skip_cache=True, policy="immutable")
        else:
            artifact.add_file(str(path), skip_cache=True, policy="immutable")
        self.run.log_artifact(artifact)

    def finish(self, succeeded: bool) -> None:
        self.run.finish(exit_code=0 if succeeded else 1)


class Swanlab(Client):
    complaint = re.compile(r"(?:WARNING|ERROR).*? - (.*(?:unavailable|[Uu]pload|[Nn]etwork).*)")

    def start(self, options: TrackingOptions) -> None:
        import swanlab

        job, settings = self.job, swanlab.Settings
        self.run = swanlab.init(
            project=options.project,
            name=options.name or job.label,
            id=job.id,
            resume="allow",
            log_dir=str(job.folder / "swanlab"),
            mode="offline" if options.offline else None,
            config=job.config,
            settings=settings(
                interactive=False,
                terminal=settings.Terminal(proxy_type="none"),
                probe=settings.Probe(git=False, runtime=False, requirements=False),
            ),
        )
        self.place = self.run.url if self.run.mode == "online" else _to_sync("swanlab", self.run.dir)

    def text(self, tag: str, text: str, step: int) -> None:
        self.run.log_text(key=tag, data=text, step=step)

    def artifact(self, path: Path) -> None:
        # One call takes a pattern, and at most 100 files.
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            self.run.save(glob.escape(str(file)), base_path=path.parent, policy="now")

    def finish(self, succeeded: bool) -> None:
        self.run.finish(state="success" if succeeded else "aborted")


CLIENTS: dict[str, type[Client]] = {"trackio": Trackio, "wandb": Wandb, "swanlab": Swanlab}


def _to_sync(program: str, folder: str | Path) -> str:
    return f"recording offline; send the run with {program} sync {shlex.quote(str(folder))}"


def _kind(path: Path) -> str:
    return "model" if path.is_dir() else "file"
