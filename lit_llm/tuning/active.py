"""The weights that train at each step of a run."""

import torch
from torch import nn
from torch.optim import Optimizer

from lit_llm.model.layers import Settle, move_buffers


class ActiveSet:
    """In this base class, the same weights train at every step, and all weights are on the device unquantised.

    Attributes:
        trainable: By name, every weight that trains at some step.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def quantize(self, part: nn.Module, device: torch.device, settle: Settle) -> None:
        """Quantise on `device` the weights in a `part` of the model that are quantised throughout the run."""

    def place(self, device: torch.device, settle: Settle) -> None:
        for weight in self.model.parameters():
            settle(weight, device)
        move_buffers(self.model, device)

    def turn_to(self, step: int, optimizer: Optimizer | None = None) -> bool:
        """Prepare the step that follows `step` finished steps. Returns whether the active weights have changed."""
        return False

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

    def caution(self, total_steps: float) -> str | None:
        """A warning, if a run of this length would leave some weights untrained."""
        return None
