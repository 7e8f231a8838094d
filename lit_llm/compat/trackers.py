"""Private names of the trackers' clients. The tracker's process imports this file, so it must not import torch."""

from typing import Any


def trackio_next_step(run: Any) -> int:
    """The first step that a Trackio run lacks. No public call gives it for a local run and a server alike."""
    return int(run._next_step)


def trackio_has_unsent_metrics(run: Any) -> bool:
    """Whether Trackio's server has refused metrics. Its client retries in the background and raises nothing."""
    return bool(run._has_local_buffer)


def wandb_metadata_off(offline: bool) -> dict[str, Any]:
    """Settings that wandb marks as internal by `x_`. No public setting stops it from recording the command line.

    Offline, machine info is off too, since collecting it may query a cloud host.
    """
    return {"x_disable_meta": True} | ({"x_disable_machine_info": True} if offline else {})
