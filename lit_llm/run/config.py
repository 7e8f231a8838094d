"""The settings of a run, as its parts get them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_llm import terminal
from lit_llm.callbacks.checkpoints import CheckpointOptions
from lit_llm.callbacks.profiler import ProfileOptions
from lit_llm.callbacks.validation import ValidationOptions
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.resume import chosen, keep_released_defaults, resume_from
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import require
from lit_llm.export.options import ExportOptions
from lit_llm.module_settings import ModuleSettings
from lit_llm.run.ray import RayOptions
from lit_llm.run.trainer import TrainerArguments
from lit_llm.run_folder import RunFolder
from lit_llm.tracking.options import TrackingOptions

_FOLDER_VARIABLE = "LIT_LLM_RUN_FOLDER"


@dataclass(frozen=True)
class RunConfig:
    model: ModuleSettings
    data: PostTrainingData
    trainer: TrainerArguments
    validation: ValidationOptions
    checkpoint: CheckpointOptions
    export: ExportOptions
    tracking: TrackingOptions
    profile: ProfileOptions
    ray: RayOptions

    @property
    def named_folder(self) -> RunFolder | None:
        root = self.trainer["default_root_dir"]
        return None if root is None else RunFolder(self._storage / Path(root).expanduser())

    def new_folder(self) -> RunFolder:
        """The first rank names it, and the ranks that it starts find the name in the environment."""
        if terminal.is_first_rank() or _FOLDER_VARIABLE not in os.environ:
            os.environ[_FOLDER_VARIABLE] = str(RunFolder.new(self._storage).path)
        return RunFolder(Path(os.environ[_FOLDER_VARIABLE]))

    def prepare_data(self, path: Path | None, stage: str) -> int:
        """Read the data before anything is written or loaded. Gives the step of the checkpoint at `path`, or 0."""
        self.model.require_data_class(self.data)
        step = 0
        if path is not None:
            checkpoint = Checkpoint.read(path)
            self.data.keep_date(checkpoint.data_state)
            keep_released_defaults(checkpoint, self.model)
            step = checkpoint.step
        self.data.prepare(self.model.source.tokenizer, self.model.max_positions)
        self.data.require_rows(stage)
        return step

    def require_validation_rows(self) -> None:
        picks_best = self.export.checkpoint == "best"
        self.validation.require_rows(self.data, picks_best)
        if self.trainer["limit_val_batches"] == 0:
            problem = "needs validation, which trainer.limit_val_batches: 0 turns off"
            require(not picks_best, f"export.checkpoint: best {problem}")
            require(not self.validation.patience, f"validation.patience {problem}")
            require(not self.validation.metrics, f"validation.metrics {problem}")

    def fit_arguments(self, resuming: bool) -> dict[str, Any]:
        """The Trainer's arguments that follow from the other settings."""
        return {"max_epochs": self.trainer.max_epochs} | self.validation.trainer_settings(resuming)

    def checkpoint_to_resume(self, ckpt_path: str | Path | None, folder: RunFolder | None) -> Path | None:
        if self.trainer["fast_dev_run"]:
            terminal.note("trainer.fast_dev_run starts from the pretrained weights, and saves nothing")
            return None
        if folder is None:
            return None if ckpt_path in (None, "last") else chosen(ckpt_path, None)
        return resume_from(ckpt_path, folder)

    @property
    def _storage(self) -> Path:
        return Path(self.ray.storage_path).expanduser().absolute() if self.ray.storage_path else Path()
