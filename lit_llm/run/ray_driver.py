"""A fit on Ray's workers. This process holds the run folder, and the workers do all else."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from lit_llm import terminal
from lit_llm.callbacks.interruption import SIGNALS, STOPPING
from lit_llm.checkpoint.resume import newest_sound
from lit_llm.compat.lightning import collective_timeout
from lit_llm.run.config import RunConfig
from lit_llm.run.ray import WorkerJob, connected, run_on_workers
from lit_llm.run_folder import RunFolder

_PASSED_ON = ("HF_", "LIT_LLM_", "WANDB_", "SWANLAB_", "TRACKIO_")


def fit(config: RunConfig, folder: RunFolder, path: Path | None, train: Callable[..., None]) -> None:
    """Each worker calls `train` with the checkpoint to resume from, and with its Trainer's devices."""
    options = config.ray
    environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    if options.address is None:
        environment["HOME"] = str(Path.home())
    before = _written_at(folder.last)

    def next_job() -> WorkerJob:
        from ray import cloudpickle

        checkpoint = newest_sound(folder) if _written_at(folder.last) != before else path
        return WorkerJob(
            pickled_call=cloudpickle.dumps(partial(train, checkpoint and checkpoint.absolute())),
            environment=environment,
            working_directory=Path.cwd(),
            timeout=collective_timeout(config.trainer["strategy"]),
            ray_folder=folder.path.absolute() / "ray",
        )

    def request_stop(*_: Any) -> None:
        if folder.stop_request.exists():
            raise KeyboardInterrupt
        terminal.note(STOPPING)
        folder.stop_request.touch()

    folder.stop_request.unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as thread, connected(options):  # in a thread, Ray Train leaves the signals alone
        handlers = {number: signal.signal(number, request_stop) for number in SIGNALS}
        try:
            thread.submit(run_on_workers, options, config.trainer["accelerator"] != "cpu", next_job).result()
        finally:
            folder.stop_request.unlink(missing_ok=True)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
