"""The checkpoint format: Lightning's, with one entry of ours that holds only plain data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_llm.checkpoint import io as checkpoint_files
from lit_llm.errors import require

FORMAT_VERSION = 1
KEY = "lit_llm"


def read(path: str | Path, verify: bool = False) -> dict[str, Any]:
    """A checkpoint of ours, whether it is one file or sharded."""
    checkpoint = checkpoint_files.read(path, verify)
    entry(checkpoint, str(path))
    return checkpoint


def entry(checkpoint: Any, name: str = "the checkpoint") -> dict[str, Any]:
    """Our entry of `checkpoint`, in the current format."""
    require(isinstance(checkpoint, dict) and KEY in checkpoint, f"{name} was not written by lit-llm")
    version = checkpoint[KEY]["format_version"]
    require(version <= FORMAT_VERSION, f"{name} has format {version}, which needs a newer lit-llm than this one")
    return checkpoint[KEY]


def rewind_epoch(checkpoint: dict[str, Any], steps_per_epoch: int) -> None:
    """Lightning counts an epoch that `max_steps` cut short as done, so a longer run would end an epoch early."""
    epochs, into_next = divmod(checkpoint["global_step"], steps_per_epoch)
    if into_next and "loops" in checkpoint:
        for counter in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            counter.update(ready=epochs + 1, started=epochs + 1, processed=epochs, completed=epochs)


def require_same(settings: dict[str, tuple[Any, Any]]) -> None:
    """Refuse a checkpoint, by naming what differs. Each of `settings` is its value there, and its value now."""
    changes = [change for name, values in settings.items() for change in _differences(name, *values)]
    require(not changes, "the checkpoint is from a different run: " + "; ".join(changes))


def _differences(name: str, was: Any, now: Any) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        if was.get("class_path") != now.get("class_path"):
            yield from _differences(name, was.get("class_path"), now.get("class_path"))
            return
        for key in was | now:
            yield from _differences(name if key == "init_args" else f"{name}.{key}", was.get(key), now.get(key))
    elif was != now:
        yield f"{name} was {was} and is {now}"
