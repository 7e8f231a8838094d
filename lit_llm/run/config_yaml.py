"""A run's config.yaml, with which the command line can repeat, resume or score the run."""

import copy
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any

import lightning as L
import yaml

from lit_llm import terminal
from lit_llm.callbacks.module_view import view_of
from lit_llm.errors import first_line
from lit_llm.options import RecordsArguments
from lit_llm.run_folder import RunFolder
from lit_llm.secrets import scrub_config
from lit_llm.storage import atomically
from lit_llm.tuning import Tuning


def resolved(config: Mapping[str, Any], values: dict[str, Any]) -> str:
    """The config as YAML without secrets. `values`, by dotted name, replace what was left to a default."""
    config = copy.deepcopy(dict(config))
    for dotted, value in values.items():
        *groups, key = dotted.split(".")
        place = config
        for group in groups:
            place[group] = place.get(group) or {}
            place = place[group]
        place[key] = value
    return yaml.safe_dump(scrub_config(config), sort_keys=False, allow_unicode=True)


def described(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Python arguments as a config spells them. An object that has no spelling gets a placeholder, and a note."""
    unspelled: list[str] = []

    def spelled(value: Any, setting: str) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return {key: spelled(one, f"{setting}.{key}") for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [spelled(one, setting) for one in value]
        if isinstance(value, RecordsArguments):
            return {"class_path": _import_path(type(value)), "init_args": spelled(value.init_args, setting)}
        if is_dataclass(value):
            options = spelled({one.name: getattr(value, one.name) for one in fields(value) if one.init}, setting)
            is_subclassed = isinstance(value, Tuning)
            return {"class_path": _import_path(type(value)), "init_args": options} if is_subclassed else options
        if isinstance(value, FunctionType) and "<" not in value.__qualname__:
            return _import_path(value)
        unspelled.append(setting)
        return f"<{type(value).__name__} given in Python>"

    config = {name: spelled(value, name) for name, value in arguments.items()}
    if unspelled:
        terminal.note(f"config.yaml cannot hold {', '.join(dict.fromkeys(unspelled))}; resume this run from Python")
    return config


def _import_path(named: type | FunctionType) -> str:
    return f"{named.__module__}.{named.__qualname__}"


class ConfigWriter(L.Callback):
    """Writes the config and the list of dropped rows, once it is certain that the run will start.

    An earlier start's files are replaced only by a run that takes a step, so the config is always one that trained.
    """

    def __init__(self, folder: RunFolder, text: str) -> None:
        self.folder = folder
        self.text = text
        self._is_written = False

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self.folder.config.exists():
            self.on_train_batch_start(trainer, pl_module)

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        if trainer.is_global_zero and not self._is_written and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with atomically(self.folder.config) as path:
                path.write_text(self.text, encoding="utf-8")
            data = view_of(pl_module).data
            if data.system_prompt and data.system_prompt != data.init_args.get("system_prompt"):  # it is from a file
                with atomically(self.folder.system_prompt) as path:
                    path.write_text(data.system_prompt, encoding="utf-8")
            try:
                data.prepared.write_dropped_rows(self.folder.dropped_rows)
            except OSError as error:
                terminal.warn(f"{self.folder.dropped_rows} could not be written: {first_line(error)}")
        self._is_written = True
