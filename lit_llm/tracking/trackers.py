"""All the loggers that a run's options ask for."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from lit_llm.options import as_options
from lit_llm.tracking.base import RunLogger
from lit_llm.tracking.csv_logger import CsvLogger
from lit_llm.tracking.options import TrackingOptions
from lit_llm.tracking.tracker_logger import TrackerLogger


class Trackers:
    """Give `loggers` to a Trainer. Leaving a `with` block closes the trackers, as failed if an error left it."""

    def __init__(
        self,
        options: TrackingOptions | Mapping[str, Any],
        folder: str | Path,
        config: Mapping[str, Any] | None = None,
        resumed_at: int | None = None,
    ) -> None:
        """Check that the clients are installed. Nothing is written or started until a Trainer runs.

        Args:
            options: The trackers, and what they get.
            folder: The run folder.
            config: The settings to record. Secrets are taken out.
            resumed_at: The steps done already, or 0 for a new run. By default, the Trainer's checkpoint decides.
        """
        options = as_options(TrackingOptions, options, "tracking")
        self._trackers = [TrackerLogger(one, folder, options, config, resumed_at) for one in options.trackers]
        self.loggers: list[RunLogger] = [*self._trackers, *([CsvLogger(folder, resumed_at)] if options.csv else [])]

    def log_artifacts(self, paths: Iterable[str | Path]) -> None:
        """Start to send those of these files and folders that exist, if the options ask for artifacts."""
        paths = list(paths)
        for tracker in self._trackers:
            tracker.log_artifacts(paths)

    def close(self, succeeded: bool = True) -> None:
        """End the trackers' runs side by side, and wait for as long as the options allow."""
        with ExitStack() as waits:
            for tracker in self._trackers:
                tracker.finish(succeeded)
                waits.callback(tracker.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close(succeeded=kind is None)
