"""The groups of settings that a config has beside `model` and `data`."""

import lightning as L

from lit_llm.callbacks.checkpoints import CheckpointOptions
from lit_llm.callbacks.profiler import ProfileOptions
from lit_llm.callbacks.validation import ValidationOptions
from lit_llm.export.options import ExportOptions
from lit_llm.run.ray import RayOptions
from lit_llm.tracking.options import TrackingOptions

OWN_GROUPS: dict[str, type] = {
    "validation": ValidationOptions,
    "checkpoint": CheckpointOptions,
    "export": ExportOptions,
    "tracking": TrackingOptions,
    "profile": ProfileOptions,
    "ray": RayOptions,
}
GROUPS: dict[str, type] = {"trainer": L.Trainer, **OWN_GROUPS}


def not_a_group(name: str) -> str:
    return f"{name} is a group of settings, as in {name}: {{key: value}}"
