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

from lit_llm.errors import UserError, require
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
        quantize_inactive: Keep inactive matrices as int8 on the device, and their exact masters on the host.
        masters_folder: Map those masters from files in this folder, instead of holding them in host memory.
        train_non_linear: Rotate the embeddings, the head and the norms too.
        empty_cache: Hand a GPU's cached memory back before every step, which is slower.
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
        self.max_active_params = None if self.max_active_params is None else _count(self.max_active_params)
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
        require(
            budget >= largest.size,
            f"max_active_params is {budget:,}, below the largest group ({largest.name}); "
            f"the least budget that works is {largest.size}"
            + (f" ({math.ceil(largest.size / 1e5) / 10}M)" if largest.size > 1e6 else ""),
        )
        return budget


class RotatingSet(ActiveSet):
    """Exchanges the active set. The optimizer knows every weight, and passes over those that have no gradient."""

    def __init__(self, model: PreTrainedModel, settings: Rotation, seed: int) -> None:
        self.settings, self.groups = settings, groups_of(model, settings.train_non_linear)
        self.turns = RotationSchedule(
            [group.size for group in self.groups], settings.budget(self.groups), settings.churn, seed
        )
        rotating = {weight for group in self.groups for weight in group.weights}
        self._masters, self._slots = list(model.parameters()), ParameterSlots(model)
        self._quantizable = set(quantizable(model) if settings.quantize_inactive else [])
        for weight in self._masters:
            weight.requires_grad_(weight in rotating)
        super().__init__(model)
        self._device: torch.device | None = None
        self._turn = 0
        for weight in rotating - self._weights_at(0):
            weight.requires_grad_(False)

    def place(self, device: torch.device, settle: Settle) -> None:
        self._device, self._settle = device, settle
        for weight in self._masters:
            self._house(weight)
        move_buffers(self.model, device)

    def turn_to(self, step: int, optimizer: Optimizer | None = None) -> bool:
        if self.settings.empty_cache and self._device and self._device.type != "cpu":
            torch.accelerator.empty_cache()
        before, self._turn = self._turn, step // self.settings.every_n_steps
        if before == self._turn:
            return False
        was, now = self._weights_at(before), self._weights_at(self._turn)
        for weight in was - now:
            # A weight that returns starts afresh, with the bias correction of a first step.
            if optimizer is not None:
                optimizer.state.pop(weight, None)
            weight.grad = None
        for weight in (*(was - now), *(now - was)):
            weight.requires_grad = weight in now
            self._house(weight)
        return was != now

    def most_active(self) -> int:
        return min(self.settings.budget(self.groups), sum(group.size for group in self.groups))

    def quantization(self) -> tuple[int, int]:
        matrices = sum(weight.numel() for weight in self._quantizable)
        return (max(matrices - self.most_active(), 0), 8) if self.settings.quantize_inactive else (0, 0)

    def metrics(self) -> dict[str, float]:
        active = self.turns.active(self._turn)
        return {
            "rotation/active_params": float(sum(self.groups[number].size for number in active)),
            "rotation/active_groups": float(len(active)),
            "rotation/coverage": self.turns.coverage(self._turn),
        }

    def description(self) -> str:
        groups = [self.groups[number] for number in sorted(self.turns.active(self._turn))]
        return "\n".join(f"{group.name}: {abridged(group.size)}" for group in groups)

    def caution(self, total_steps: float) -> str | None:
        turns, every = self.turns.in_a_cycle, self.settings.every_n_steps
        if math.isinf(turns):
            return f"churn is 0, so no cycle is ever completed: only {self.turns.coverage(0):.0%} of the weights train"
        if total_steps > (turns - 1) * every:
            return None
        covered = self.turns.coverage(max(int(total_steps) - 1, 0) // every)
        shorter = (
            f"every_n_steps of {int(total_steps // turns)}" if total_steps >= turns else "max_active_params larger"
        )
        return (
            f"a cycle of rotation takes {turns * every:,} steps, and in this run's {counted(int(total_steps), 'step')} "
            f"only {covered:.0%} of the weights train. For a whole cycle, train longer or have Rotation's {shorter}"
        )

    def _weights_at(self, turn: int) -> set[nn.Parameter]:
        return {weight for number in self.turns.active(turn) for weight in self.groups[number].weights}

    def _house(self, weight: nn.Parameter) -> None:
        """Put a weight on the device, or an inactive matrix's codes. No rounded value is ever copied back."""
        if self._device is None:
            return
        if weight.requires_grad or weight not in self._quantizable:
            self._settle(weight, self._device)
            self._slots.swap(weight, weight)
            return
        at_home = weight.data
        self._settle(weight, self._device)
        self._slots.swap(weight, quantized_parameter(weight, 8, self._device, weight.dtype, keep_master=True))
        folder = self.settings.masters_folder
        weight.data = at_home.cpu() if folder is None else _mapped(weight.data, Path(folder).expanduser())


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that lives in a file with no name, which goes when the copy does."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        # Written, not assigned through the mapping, so that a full disk is an error and not a crash.
        file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def _count(written: float | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d+)?) ?([KMB]?)", re.sub("[_,]", "", str(written).strip().upper()))
    if not found or (count := int(Decimal(found[1]) * _UNITS[found[2]])) < 1:
        raise UserError(f"max_active_params is a count such as 30000000, 400M or 1.5B, not {written}")
    return count
