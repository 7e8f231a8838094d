"""The facts of a Trainer that decide what can run and what fits. `check` knows them without making one."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import lightning as L
import torch

# In one run of a pipeline's schedule, which keeps buffers for each. With fewer, the stages would idle more.
MICRO_BATCHES_PER_STAGE = 8


class Dtypes(NamedTuple):
    weights: str  # of those that train
    frozen: str  # of a base that the tuning freezes
    computing: str  # of the matrix products


DTYPES = {
    "32-true": Dtypes("float32", "float32", "float32"),
    "bf16-mixed": Dtypes("float32", "bfloat16", "bfloat16"),
    "16-mixed": Dtypes("float32", "float32", "float16"),
    "bf16-true": Dtypes("bfloat16", "bfloat16", "bfloat16"),
}


@dataclass(frozen=True)
class TrainerSettings:
    device: str  # its type
    ranks: int
    precision: str
    clip: float
    clips_by_value: bool
    is_deterministic: bool = False

    @classmethod
    def of(cls, trainer: L.Trainer) -> Self:
        return cls(
            device=trainer.strategy.root_device.type,
            ranks=trainer.world_size,
            precision=trainer.precision,
            clip=trainer.gradient_clip_val or 0.0,
            clips_by_value=trainer.gradient_clip_algorithm == "value",
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
        )


@dataclass(frozen=True)
class ShardingDegrees:
    """Into how many parts a strategy divides each thing. What it keeps in CPU memory has infinitely many.

    Attributes:
        data: The ranks that get different examples.
        gathers: The parts of a layer's weights are all-gathered while it computes.
        masters: The optimizer has its own fp32 copy of the weights, and those that compute are bf16 if they can be.
    """

    data: int
    weights: float = 1
    gradients: float = 1
    optimizer: float = 1
    gathers: bool = False
    masters: bool = False
    context: int = 1
    tensor: int = 1
    expert: int = 1
    stages: int = 1


def total_steps(max_steps: int, max_epochs: int | None, steps_per_epoch: int) -> float:
    """The length of a run, which is infinite if only time or a callback ends it."""
    by_epochs = math.inf if max_epochs is None or max_epochs == -1 else max_epochs * steps_per_epoch
    return min(math.inf if max_steps == -1 else max_steps, by_epochs)
