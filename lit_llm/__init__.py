"""Post-train Hugging Face language models on PyTorch Lightning."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_llm.compat.importer import OldNameFinder

if TYPE_CHECKING:
    from lit_llm.batch import Batch as Batch
    from lit_llm.data.loader import LoaderOptions as LoaderOptions
    from lit_llm.data.module import FeedbackData as FeedbackData
    from lit_llm.data.module import PreferenceData as PreferenceData
    from lit_llm.data.module import SFTData as SFTData
    from lit_llm.data.source import Source as Source
    from lit_llm.errors import UserError as UserError
    from lit_llm.objectives.distill import DistillModule as DistillModule
    from lit_llm.objectives.dpo import DPOModule as DPOModule
    from lit_llm.objectives.kto import KTOModule as KTOModule
    from lit_llm.objectives.sft import RotationModule as RotationModule
    from lit_llm.objectives.sft import SFTModule as SFTModule
    from lit_llm.optim import OptimizerOptions as OptimizerOptions
    from lit_llm.optim import ScheduleOptions as ScheduleOptions
    from lit_llm.run.run import Run as Run
    from lit_llm.strategies.ddp import DDP as DDP
    from lit_llm.strategies.fsdp import FSDP as FSDP
    from lit_llm.strategies.parallel.strategy import ModelParallel as ModelParallel
    from lit_llm.strategies.zero import ZeRO as ZeRO
    from lit_llm.training.frozen_model import FrozenModel as FrozenModel
    from lit_llm.training.loss_normalization import Sums as Sums
    from lit_llm.training.module import PostTrainingModule as PostTrainingModule
    from lit_llm.tuning import Full as Full
    from lit_llm.tuning import LoRA as LoRA
    from lit_llm.tuning import Rotation as Rotation
    from lit_llm.tuning import Tuning as Tuning

# Each name is imported when it is first used, so that `lit-llm --help` does not wait for torch.
_HOMES = {
    "Batch": "batch",
    "DDP": "strategies.ddp",
    "DPOModule": "objectives.dpo",
    "DistillModule": "objectives.distill",
    "FSDP": "strategies.fsdp",
    "FeedbackData": "data.module",
    "FrozenModel": "training.frozen_model",
    "Full": "tuning",
    "KTOModule": "objectives.kto",
    "LoRA": "tuning",
    "LoaderOptions": "data.loader",
    "ModelParallel": "strategies.parallel.strategy",
    "OptimizerOptions": "optim",
    "PostTrainingModule": "training.module",
    "PreferenceData": "data.module",
    "Rotation": "tuning",
    "RotationModule": "objectives.sft",
    "Run": "run.run",
    "SFTData": "data.module",
    "SFTModule": "objectives.sft",
    "ScheduleOptions": "optim",
    "Source": "data.source",
    "Sums": "training.loss_normalization",
    "Tuning": "tuning",
    "UserError": "errors",
    "ZeRO": "strategies.zero",
}
__all__ = list(_HOMES)

sys.meta_path.insert(0, OldNameFinder())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
