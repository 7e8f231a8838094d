"""`lit-llm fit` on Ray's workers. This process holds the run folder, and the workers do all else."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout

from lit_llm import terminal
from lit_llm.callbacks.interruption import SIGNALS, STOPPING
from lit_llm.cli import start
from lit_llm.cli.parsing import CommandLine
from lit_llm.run.ray import connected, run_on_workers
from lit_llm.run_folder import RunFolder

_PASSED_ON = ("HF_", "LIT_LLM_", "WANDB_", "SWANLAB_", "TRACKIO_")


def fit(cli: CommandLine, folder: RunFolder, path: Path | None, work: Callable[..., None]) -> None:
    options = cli.config_init.ray
    environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    if options.address is None:
        environment["HOME"] = str(Path.home())
    # The config travels as text, since other nodes may not have its files.
    config, place, before = cli.as_given(), folder.path.absolute(), _written_at(folder.last)

    def job() -> dict[str, Any]:
        checkpoint = start.newest_sound(folder) if _written_at(folder.last) != before else path
        return {
            "function": f"{work.__module__}.{work.__name__}",
            "arguments": [config, place, checkpoint and checkpoint.absolute()],
            "folder": str(Path.cwd()),
            "environment": environment,
            "timeout": getattr(cli.config_init.trainer.strategy, "_timeout", default_pg_timeout),
            "ray_folder": str(place / "ray"),
        }

    def request_stop(*_: Any) -> None:
        if folder.stop_request.exists():
            raise KeyboardInterrupt
        terminal.note(STOPPING)
        folder.stop_request.touch()

    folder.stop_request.unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as thread, connected(options):  # in a thread, Ray Train leaves the signals alone
        handlers = {number: signal.signal(number, request_stop) for number in SIGNALS}
        try:
            thread.submit(run_on_workers, options, cli.config_init.trainer.accelerator != "cpu", job).result()
        finally:
            folder.stop_request.unlink(missing_ok=True)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
