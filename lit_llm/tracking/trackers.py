"""All the loggers that a run's options ask for."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from lit_llm.options import as_options
from lit_llm.tracking.base import RunLogger
from lit_llm.tracking.csv_logger import CsvLogger
from lit_llm.tracking.options import TrackingOptions
from lit_llm.tracking.tracker_logger import TrackerLogger


class Trackers:
    """Give `loggers` to a Trainer. Leaving a `with` block closes the trackers, as failed after an error."""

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
        self._logger = TrackerLogger(options, folder, config or {}, resumed_at)
        self.loggers: list[RunLogger] = []
        if options.trackers:
            options.check()
            self.loggers.append(self._logger)
        if options.csv:
            self.loggers.append(CsvLogger(folder, resumed_at))

    def log_artifacts(self, paths: Iterable[str | Path]) -> None:
        """Start to upload the files and folders in `paths` that exist, if the options ask for artifacts."""
        self._logger.log_artifacts([Path(path).absolute() for path in paths if Path(path).exists()])

    def close(self, succeeded: bool = True) -> None:
        """End the trackers' runs in parallel, and wait until everything is sent or the timeout is over."""
        self._logger.close(succeeded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close(succeeded=kind is None)
