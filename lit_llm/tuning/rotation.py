"""Partial rotation: every weight trains, but only a bounded set at a time."""

import math
import re
import tempfile
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.extras import require_package
from lit_llm.model.layers import Settle, move_buffers
from lit_llm.terminal import abridged, counted, warn
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.base import Tuning
from lit_llm.tuning.quantized import ParameterSlots, quantizable, quantized_parameter
from lit_llm.tuning.rotation_groups import Group, groups_of
from lit_llm.tuning.rotation_schedule import RotationSchedule

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}


@dataclass
class Rotation(Tuning):
    """Train every weight in turn, with gradients and optimizer state for the active set only.

    Attributes:
        max_active_params: The budget, as in 400M or 1.5B. By default a tenth of the model, or its largest group.
        every_n_steps: Optimizer steps between exchanges.
        churn: The share of the active set that leaves at an exchange, from 0 to 1.
        quantize_inactive: Keep inactive matrices as int8 on the device, and their master weights on the CPU.
        masters_folder: Map those master weights from files in this folder, instead of holding them in CPU memory.
        train_non_linear: Rotate the embeddings, the head and the norms too.
        empty_cache: Free the GPU's cached memory before every step, which is slower.
    """

    max_active_params: int | float | str | None = None
    every_n_steps: int = 50
    churn: float = 1.0
    quantize_inactive: bool = False
    masters_folder: str | None = None
    train_non_linear: bool = True
    empty_cache: bool = False

    lr_factor: ClassVar[float] = 5.0
    changes_active_set: ClassVar[bool] = True
    of_the_machine: ClassVar[tuple[str, ...]] = ("masters_folder", "empty_cache")

    def __post_init__(self) -> None:
        self.max_active_params = None if self.max_active_params is None else _parse_count(self.max_active_params)
        require(self.every_n_steps >= 1, f"Rotation's every_n_steps must be at least 1, not {self.every_n_steps}")
        require(0 <= self.churn <= 1, f"Rotation's churn is a share from 0 to 1, not {self.churn}")
        require(self.quantize_inactive or not self.masters_folder, "Rotation's masters_folder needs quantize_inactive")
        if self.quantize_inactive:
            require_package("bitsandbytes", "quantize_inactive")

    @property
    def quantizes(self) -> bool:
        return self.quantize_inactive

    def apply(self, model: PreTrainedModel, new_tokens: list[int]) -> PreTrainedModel:
        if new_tokens and not self.train_non_linear:
            warn(f"the embeddings of {counted(len(new_tokens), 'new token')} stay untrained; set train_non_linear")
        return model

    def active_set(self, model: PreTrainedModel, seed: int) -> "RotatingSet":
        return RotatingSet(model, self, seed)

    def budget(self, groups: list[Group]) -> int:
        require(groups, "Rotation finds no weights to train in this model")
        largest = max(groups, key=lambda group: group.size)
        budget = int(self.max_active_params or max(sum(group.size for group in groups) // 10, largest.size))
        in_millions = f" ({math.ceil(largest.size / 1e5) / 10}M)" if largest.size > 1e6 else ""
        require(
            budget >= largest.size,
            f"max_active_params is {budget:,}, below the largest group ({largest.name}); "
            f"the least budget that works is {largest.size}{in_millions}",
        )
        return budget


class RotatingSet(ActiveSet):
    """Exchanges the active groups. The optimizer holds every weight, and skips those that have no gradient."""

    def __init__(self, model: PreTrainedModel, settings: Rotation, seed: int) -> None:
        self.settings = settings
        self.groups = groups_of(model, settings.train_non_linear)
        sizes = [group.size for group in self.groups]
        self.schedule = RotationSchedule(sizes, settings.budget(self.groups), settings.churn, seed)
        self._masters = list(model.parameters())
        self._slots = ParameterSlots(model)
        self._quantizable = set(quantizable(model) if settings.quantize_inactive else [])
        self._device: torch.device | None = None
        self._period = 0
        rotating = {weight for group in self.groups for weight in group.weights}
        for weight in self._masters:
            weight.requires_grad_(weight in rotating)
        super().__init__(model)  # records all the rotating weights as trainable
        for weight in rotating - self._active_weights():
            weight.requires_grad_(False)

    def place(self, device: torch.device, settle: Settle) -> None:
        self._device = device
        self._settle = settle
        for weight in self._masters:
            self._place_weight(weight)
        move_buffers(self.model, device)

    def turn_to(self, step: int, optimizer: Optimizer | None = None) -> bool:
        if self.settings.empty_cache and self._device and self._device.type != "cpu":
            torch.accelerator.empty_cache()
        period = step // self.settings.every_n_steps
        if period == self._period:
            return False
        before = self._active_weights()
        self._period = period
        now = self._active_weights()
        for weight in before - now:
            # A weight that returns later starts afresh, with the bias correction of a first step.
            if optimizer is not None:
                optimizer.state.pop(weight, None)
            weight.grad = None
        for weight in (*(before - now), *(now - before)):  # the leaving weights first, to free their memory
            weight.requires_grad = weight in now
            self._place_weight(weight)
        return before != now

    def most_active(self) -> int:
        return min(self.settings.budget(self.groups), sum(group.size for group in self.groups))

    def quantization(self) -> tuple[int, int]:
        matrices = sum(weight.numel() for weight in self._quantizable)
        return (max(matrices - self.most_active(), 0), 8) if self.settings.quantize_inactive else (0, 0)

    def metrics(self) -> dict[str, float]:
        return {
            "rotation/active_params": float(sum(group.size for group in self._active_groups())),
            "rotation/active_groups": float(len(self._active_groups())),
            "rotation/coverage": self.schedule.coverage(self._period),
        }

    def description(self) -> str:
        return "\n".join(f"{group.name}: {abridged(group.size)}" for group in self._active_groups())

    def caution(self, total_steps: float) -> str | None:
        periods = self.schedule.periods_per_cycle
        every = self.settings.every_n_steps
        if math.isinf(periods):
            covered = self.schedule.coverage(0)
            return f"churn is 0, so no cycle is ever completed: only {covered:.0%} of the weights train"
        if total_steps > (periods - 1) * every:
            return None
        steps = int(total_steps)
        covered = self.schedule.coverage(max(steps - 1, 0) // every)
        remedy = f"every_n_steps of {int(steps // periods)}" if steps >= periods else "max_active_params larger"
        return (
            f"a cycle of rotation takes {periods * every:,} steps, and in this run's {counted(steps, 'step')} "
            f"only {covered:.0%} of the weights train. For a whole cycle, train longer or have Rotation's {remedy}"
        )

    def _active_groups(self) -> list[Group]:
        return [self.groups[index] for index in sorted(self.schedule.active(self._period))]

    def _active_weights(self) -> set[nn.Parameter]:
        return {weight for group in self._active_groups() for weight in group.weights}

    def _place_weight(self, weight: nn.Parameter) -> None:
        """Put `weight` on the device, or a quantised copy if it is inactive. Rounded values never reach the master."""
        if self._device is None:
            return
        master = weight.data
        self._settle(weight, self._device)
        if weight.requires_grad or weight not in self._quantizable:
            self._slots.swap(weight, weight)
            return
        self._slots.swap(weight, quantized_parameter(weight, 8, self._device, keep_master=True))
        folder = self.settings.masters_folder
        weight.data = master.cpu() if folder is None else _mapped(weight.data, Path(folder).expanduser())


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that is mapped from a deleted file, so its disk space is freed with it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        # Written, not assigned through the mapping, so that a full disk is an error and not a crash.
        file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def _parse_count(written: float | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d+)?) ?([KMB]?)", re.sub("[_,]", "", str(written).strip().upper()))
    count = int(Decimal(found[1]) * _UNITS[found[2]]) if found else 0
    require(count >= 1, f"max_active_params is a count such as 30000000, 400M or 1.5B, not {written}")
    return count
