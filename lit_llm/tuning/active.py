"""The weights that train at each step of a run."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lit_llm.model.layers import Settle, move_buffers, weights_outside


class ActiveSet:
    """In this base class, the same weights train at every step, and all weights are on the device unquantised.

    Attributes:
        trainable: By name, every weight that trains at some step.
        outside_model: The parameters that train now and are not the model's own.
    """

    outside_model: nn.Module | None = None

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def quantize(self, part: nn.Module, device: torch.device, settle: Settle) -> None:
        """Quantise on `device` the weights in a `part` of the model that are quantised throughout the run."""

    def place(self, device: torch.device, settle: Settle) -> None:
        for weight in self.model.parameters():
            settle(weight, device)
        move_buffers(self.model, device)

    def undo(self) -> None:
        """Leave the model as it was found, for another active set."""

    def plan(self, total_steps: float) -> None:
        """Before a run's first step, choose what follows from its length."""

    def state(self) -> dict[str, Any]:
        """What `plan` chose, as plain data for checkpoints."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Go on as a checkpoint's run was planned."""

    def note_on_resuming(self, state: dict[str, Any], total_steps: float) -> str | None:
        """How a checkpoint's `state` differs from what `plan` would choose now."""
        return None

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        """Adapt an optimizer of the `trainable` weights, before it has stepped or has loaded a checkpoint."""

    def turn_to(self, step: int, optimizer: Optimizer | None = None) -> bool:
        """Prepare the step that follows `step` finished steps. Returns whether the active weights have changed."""
        return False

    def training_step(self) -> AbstractContextManager:
        """Context for a step's forward and backward passes."""
        return nullcontext()

    def after_step(self) -> None:
        """Called when the optimizer has updated the weights."""

    def activate_worst_case(self) -> None:
        """For a forecast: have the embeddings and the head train, if they ever do."""
        for weight in set(weights_outside(self.model)) & set(self.trainable.values()):
            weight.requires_grad_(True)

    def sliced_shares(self) -> dict[nn.Module, float]:
        """For each frozen embedding or head of which some rows train now, the share of its rows."""
        return {}

    def most_active(self) -> int:
        return sum(weight.numel() for weight in self.trainable.values())

    def quantization(self) -> tuple[int, int]:
        """The number of quantised weights while `most_active` weights train, and their bits per weight."""
        return 0, 0

    def metrics(self) -> dict[str, float]:
        return {}

    def description(self) -> str | None:
        """Names the active weights, if they change during a run."""
        return None

    def cycles(self, total_steps: float) -> float | None:
        """How often a run of this length goes through all the weights, if they take turns."""
        return None

    def summary(self, total_steps: float) -> str | None:
        """For the plan before training: how the weights take turns."""
        return None

    def caution(self, total_steps: float) -> str | None:
        """A warning, if a run of this length would leave some weights untrained."""
        return None
