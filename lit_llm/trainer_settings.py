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


class Monitor(L.Callback):
    """Tells a Trainer's other callbacks which metric the best checkpoint and early stopping follow.

    Args:
        answer_tokens: For a metric of generated answers, where those are cut.
    """

    def __init__(self, name: str = "loss", lower_is_better: bool = True, answer_tokens: int | None = None) -> None:
        self.name = name
        self.lower_is_better = lower_is_better
        self.answer_tokens = answer_tokens
        self.tag = f"val/{name}"

    @classmethod
    def of(cls, trainer: L.Trainer) -> Self:
        return next((one for one in trainer.callbacks if isinstance(one, cls)), cls())  # type: ignore[attr-defined]


@dataclass(frozen=True)
class LoopSettings:
    """What a Trainer decides of a run's result. Checkpoints store the fields under these names."""

    max_steps: int | None
    max_epochs: int | None
    min_steps: int
    min_epochs: int
    gradient_clip_val: float
    gradient_clip_algorithm: str
    precision: str
    val_check_interval: float | None
    check_val_every_n_epoch: int | None
    limit_val_batches: float
    patience: int | None
    min_delta: float
    monitor: str
    answer_tokens: int | None

    @classmethod
    def of(cls, trainer: L.Trainer) -> Self:
        stopping = trainer.early_stopping_callback
        monitor = Monitor.of(trainer)
        return cls(
            max_steps=None if trainer.max_steps == -1 else trainer.max_steps,
            max_epochs=None if trainer.max_epochs == -1 else trainer.max_epochs,
            min_steps=trainer.min_steps or 0,
            min_epochs=trainer.min_epochs or 0,
            gradient_clip_val=trainer.gradient_clip_val or 0.0,
            gradient_clip_algorithm="value" if trainer.gradient_clip_algorithm == "value" else "norm",
            precision=trainer.precision,
            val_check_interval=getattr(trainer, "val_check_interval", None),  # an interval in time leaves it unset
            check_val_every_n_epoch=trainer.check_val_every_n_epoch,
            limit_val_batches=trainer.limit_val_batches,
            patience=stopping.patience if stopping else None,
            min_delta=abs(stopping.min_delta) if stopping else 0.0,
            monitor=monitor.name,
            answer_tokens=monitor.answer_tokens,
        )

    def total_steps(self, steps_per_epoch: int) -> float:
        return total_steps(self.max_steps, self.max_epochs, steps_per_epoch)


def total_steps(max_steps: int | None, max_epochs: int | None, steps_per_epoch: int) -> float:
    """The length of a run, which is infinite if only time or a callback ends it."""
    by_steps = math.inf if max_steps is None or max_steps == -1 else max_steps
    by_epochs = math.inf if max_epochs is None or max_epochs == -1 else max_epochs * steps_per_epoch
    return min(by_steps, by_epochs)
