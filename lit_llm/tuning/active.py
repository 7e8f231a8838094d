"""The weights that train, while a run is under way."""

import torch
from torch import nn
from torch.optim import Optimizer

from lit_llm.model.layers import Settle, move_buffers


class ActiveSet:
    """As it stands, the same weights train at every step, and all weights are on the device as they are.

    Attributes:
        trainable: By name, every weight that trains at some step.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def place(self, device: torch.device, settle: Settle) -> None:
        for weight in self.model.parameters():
            settle(weight, device)
        move_buffers(self.model, device)

    def turn_to(self, step: int, optimizer: Optimizer | None = None) -> bool:
        """Get ready for the step that follows `step` earlier ones. Says whether other weights train in it."""
        return False

    def most_active(self) -> int:
        return sum(weight.numel() for weight in self.trainable.values())

    def quantization(self) -> tuple[int, int]:
        """How many weights are packed while that many are active, and in how many bits each."""
        return 0, 0

    def metrics(self) -> dict[str, float]:
        return {}

    def description(self) -> str | None:
        """Which weights are active, where that changes."""
        return None

    def caution(self, total_steps: float) -> str | None:
        """What a run of this length would leave undone."""
        return None
