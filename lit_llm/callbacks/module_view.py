"""What callbacks may read of the LightningModule."""

from typing import Any, Protocol, cast

import lightning as L

from lit_llm.batch import Batch
from lit_llm.data.module import PostTrainingData
from lit_llm.model.forward import Forward
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy


class ModuleView(Protocol):
    settings: ModuleSettings
    policy_forward: Forward

    @property
    def policy(self) -> Policy: ...

    @property
    def frozen_forwards(self) -> list[Forward]: ...

    @property
    def forward_only_batches(self) -> list[Batch]: ...

    @property
    def data(self) -> PostTrainingData: ...

    @property
    def total_steps(self) -> float: ...

    @property
    def follows_schedule(self) -> bool: ...

    @property
    def objective_settings(self) -> dict[str, Any]: ...


def view_of(module: L.LightningModule) -> ModuleView:
    """Lightning types the argument of its hooks as any LightningModule."""
    return cast(ModuleView, module)
