"""A second model that stays loaded and never trains, such as a teacher."""

import gc

import torch
from torch import Tensor

from lit_llm.batch import Batch
from lit_llm.errors import UserError
from lit_llm.model.forward import Forward
from lit_llm.model.logits import LazyLogits
from lit_llm.model.scoring import Scores
from lit_llm.policy import Policy
from lit_llm.training.preflight import check_head
from lit_llm.training.setup import PlacedPolicy
from lit_llm.tuning.frozen import FrozenSettings


class FrozenModel:
    """Made by `PostTrainingModule.frozen_model`. It is in memory while a Trainer runs, and in no checkpoint.

    Attributes:
        digest: A short digest of its weights, once they have been loaded.
    """

    def __init__(self, settings: FrozenSettings) -> None:
        self.settings = settings
        self.name = settings.source.name
        self.digest: str | None = None
        self._forward: Forward | None = None

    @property
    def forward(self) -> Forward:
        if self._forward is None:
            raise UserError(f"the {self.settings.role} {self.name} is loaded only while a Trainer runs its module")
        return self._forward

    @torch.no_grad()
    def score(self, batch: Batch) -> Scores:
        """As the module's own `score`, without gradients."""
        with self.forward.patched():
            return self.forward.score(batch)

    @torch.no_grad()
    def logits(self, batch: Batch) -> LazyLogits:
        """As the module's own `logits`, without gradients."""
        with self.forward.patched():
            return self.forward.logits(batch)

    @torch.no_grad()
    def hidden_states(self, batch: Batch) -> Tensor:
        """[targets, width]: the head's input for each target token."""
        with self.forward.patched():
            return self.forward.hidden_states(batch)

    def load(self, placed: PlacedPolicy) -> None:
        """Put it on the device, or shard it if the policy's weights are sharded."""
        self.unload()
        backend = placed.backend
        build = placed.policy.build.for_inference()
        frozen = Policy(self.settings.source, self.settings.tuning, build, lazily=backend.shards)
        self.digest = frozen.start
        if not backend.shards:
            frozen.place(backend.device)
        with backend.model_to_check(frozen) as model:
            forward = placed.second_forward(frozen, model, self.settings.role)
        check_head(placed.settings, forward, self.name)
        backend.shard_frozen(frozen)
        self._forward = forward

    def unload(self) -> None:
        if self._forward is not None:
            self._forward = None
            gc.collect()  # a model holds cycles, and the export needs that memory now
