"""Makes the Trainer that a config asks for, with our defaults where it is silent."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger

from lit_llm.callbacks.progress import StepProgress
from lit_llm.errors import UserError, first_line, require
from lit_llm.run.trainer_support import check_arguments
from lit_llm.strategies.names import named
from lit_llm.tracking.guard import guarded_logger

TRAINER_DEFAULTS = {"gradient_clip_val": 1.0, "log_every_n_steps": 1, "num_sanity_val_steps": 0}
_SHORT_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}


class TrainerArguments(dict[str, Any]):
    """Every argument of Lightning's Trainer."""

    @classmethod
    def of(cls, given: Mapping[str, Any], folder: str | Path | None) -> Self:
        require(isinstance(given, Mapping), f"trainer is a dict of a Trainer's arguments, not {type(given).__name__}")
        defaults = {name: one.default for name, one in inspect.signature(L.Trainer).parameters.items()}
        for key in given.keys() - defaults.keys():
            raise UserError(f'trainer has no key "{key}"; its keys are the arguments of Lightning\'s Trainer')
        arguments = cls(defaults | TRAINER_DEFAULTS | dict(given))
        if folder is not None:
            require(arguments["default_root_dir"] is None, "give the folder or trainer.default_root_dir, not both")
            arguments["default_root_dir"] = folder
        check_arguments(arguments, defaults)
        return arguments

    @property
    def saves_checkpoints(self) -> bool:
        return self["enable_checkpointing"] is not False

    @property
    def max_epochs(self) -> int | None:
        if self["max_epochs"] is None and self["max_steps"] == -1:
            return -1 if self["max_time"] else 1
        return self["max_epochs"]

    @property
    def accelerator(self) -> Any:
        """Left to itself, Lightning takes a Mac's GPU, on which lit-llm has never run."""
        if self["accelerator"] != "auto":
            return self["accelerator"]
        return "cuda" if torch.cuda.is_available() else "cpu"

    def precision(self, accelerator: str | None = None, is_planned_for_gpu: bool = False) -> str:
        """With `is_planned_for_gpu`, the run is for a GPU that is not here."""
        if self["precision"] is not None:
            return _SHORT_PRECISIONS.get(str(self["precision"]), self["precision"])
        if is_planned_for_gpu:
            return "bf16-mixed"
        if (accelerator or self["accelerator"]) in ("auto", "gpu", "cuda") and torch.cuda.is_available():
            return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
        return "32-true"

    def build(self, callbacks: list[L.Callback], loggers: list[Logger], **changes: Any) -> L.Trainer:
        """The Trainer, with these `callbacks` and `loggers` beside its own, and our progress bar unless it has one."""
        given_callbacks = _listed(self["callbacks"])
        has_bar = any(isinstance(one, ProgressBar) for one in given_callbacks)
        if self["enable_progress_bar"] is not False and not has_bar:
            callbacks = [*callbacks[:1], StepProgress(), *callbacks[1:]]
        loggers = [] if self["logger"] is False else [*loggers, *map(guarded_logger, _listed(self["logger"]))]
        ours: dict[str, Any] = {
            "accelerator": self.accelerator,
            "min_epochs": self["min_epochs"] or 0,  # beside `min_steps`, Lightning would make it 1
            "callbacks": [*given_callbacks, *callbacks],
            "logger": loggers or False,
            "enable_model_summary": bool(self["enable_model_summary"]),
            "strategy": named(copy.deepcopy(self["strategy"])),  # a strategy serves one Trainer
            "precision": self.precision(changes.get("accelerator")),
            "plugins": [*_listed(self["plugins"]), *changes.pop("plugins", [])],
        }
        try:
            return L.Trainer(**self | ours | changes)
        except Exception as error:  # all that its constructor does is to check the arguments
            raise UserError(f"trainer: {first_line(error)}") from error


def _listed(value: Any) -> list[Any]:
    return [] if value is None or value is True else list(value) if isinstance(value, list | tuple) else [value]
