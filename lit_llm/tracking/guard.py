"""Keeps a failure of something that only watches a run from ending that run."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from lightning.pytorch.loggers import Logger

from lit_llm import terminal
from lit_llm.errors import first_line

_LOGGER_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize")


def guarded_logger(logger: Logger) -> Logger:
    """The user's own logger, whose errors are now one warning. It stays the same object, as their callbacks expect."""
    errors: list[str] = []
    for name in _LOGGER_METHODS:
        setattr(logger, name, _GuardedMethod(logger, name, errors))
    return logger


@dataclass
class _GuardedMethod:
    logger: Logger
    name: str
    errors: list[str]

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        kind = type(self.logger)
        try:
            getattr(kind, self.name)(self.logger, *args, **kwargs)
        except Exception as error:  # another library's logger may fail in any way
            if not self.errors:
                self.errors.append(first_line(error))
                terminal.warn(f"{kind.__name__} failed, and may lack steps; training goes on: {first_line(error)}")


@contextmanager
def guarded_output() -> Iterator[None]:
    """Context in which a closed pipe or a full disk under standard output or error costs only the output."""
    with (
        redirect_stdout(_GuardedStream(sys.stdout, "standard output")),
        redirect_stderr(_GuardedStream(sys.stderr, "standard error")),
    ):
        yield


@dataclass(eq=False)
class _GuardedStream:
    stream: TextIO
    label: str
    has_failed: bool = field(default=False, init=False)

    def write(self, text: str) -> int:
        try:
            self._attempt(lambda: self.stream.write(text))
        except UnicodeEncodeError:  # on Windows, a pipe has a legacy code page
            self.write(text.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        if self.has_failed:
            return
        try:
            action()
        except OSError as error:
            self.has_failed = True
            # What the stream still buffers would fail again as Python exits, and change the exit status.
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.stream.fileno())
            terminal.warn(f"{self.label} cannot be written ({first_line(error)}); training and saving go on")
