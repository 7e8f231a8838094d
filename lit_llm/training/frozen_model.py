"""A second model that stays loaded and never trains, such as a teacher."""

from contextlib import ExitStack

import torch
from torch import Tensor

from lit_llm.batch import Batch
from lit_llm.errors import UserError
from lit_llm.model.forward import Forward
from lit_llm.model.scoring import Scores
from lit_llm.training.setup import PlacedPolicy


class FrozenModel:
    """Made by `PostTrainingModule.frozen_model`. It is in memory while a Trainer runs, and in no checkpoint."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._forward: Forward | None = None
        self._placement = ExitStack()

    @property
    def forward(self) -> Forward:
        if self._forward is None:
            raise UserError(f"the frozen model {self.name} is loaded only while a Trainer runs its module")
        return self._forward

    @torch.no_grad()
    def score(self, batch: Batch) -> Scores:
        """As the module's own `score`, without gradients."""
        with self.forward.patched():
            return self.forward.score(batch)

    @torch.no_grad()
    def hidden_states(self, batch: Batch) -> Tensor:
        """[targets, width]: the head's input for each target token."""
        with self.forward.patched():
            return self.forward.hidden_states(batch)

    def load(self, placed: PlacedPolicy) -> None:
        self.unload()
        placement = placed.beside(placed.load_frozen(self.name), "frozen", saves_memory=placed.policy.tuning.quantizes)
        self._forward = self._placement.enter_context(placement)

    def unload(self) -> None:
        self._forward = None
        self._placement.close()
