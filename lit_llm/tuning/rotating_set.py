"""The active set of a rotation: exchanges its groups, and places each weight by whether it trains."""

import math
import tempfile
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from lit_llm.model.layers import Settle, move_buffers
from lit_llm.terminal import abridged, counted
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.quantized import ParameterSlots, quantizable, quantized_parameter
from lit_llm.tuning.rotation_groups import Group
from lit_llm.tuning.rotation_schedule import Pace, RotationSchedule, pace_for
from lit_llm.tuning.rotation_slices import ActiveSlices, TableSlice, replace_tables


class RotationSettings(Protocol):
    """What the active set reads of a `Rotation`."""

    every_n_steps: int | None
    churn: float | None
    quantize_inactive: bool
    masters_folder: str | None
    empty_cache: bool

    def groups(self, model: PreTrainedModel) -> list[Group]: ...

    def budget(self, groups: list[Group]) -> int: ...


class RotatingSet(ActiveSet):
    """Exchanges the active groups. The optimizer holds every weight, and skips those that have no gradient."""

    def __init__(self, model: PreTrainedModel, settings: RotationSettings, seed: int) -> None:
        self.settings = settings
        self.groups = settings.groups(model)
        sizes = [group.size for group in self.groups]
        spread = settings.every_n_steps is None
        self._schedule_for = partial(RotationSchedule, sizes, settings.budget(self.groups), seed=seed, spread=spread)
        self.plan(math.inf)
        self._period = 0
        self._active = self._groups_at(0)
        self._masters = list(model.parameters())
        self._slots = ParameterSlots(model)
        self._quantizable = set(quantizable(model) if settings.quantize_inactive else [])
        self._parts = _parts_of(self.groups)
        self._tables = {part.table for part in self._parts}
        self._slices = ActiveSlices()
        self.outside_model = self._slices if self._parts else None
        self._device: torch.device | None = None
        rotating = _whole_weights(self.groups) | self._tables
        for weight in self._masters:
            weight.requires_grad_(weight in rotating)
        super().__init__(model)  # records all the rotating weights as trainable
        for weight in rotating - _whole_weights(self._active):
            weight.requires_grad_(False)
        self._slices.hold(_parts_of(self._active))

    def place(self, device: torch.device, settle: Settle) -> None:
        self._device = device
        self._settle = settle
        for weight in self._masters:
            self._place_weight(weight)
        move_buffers(self.model, device)
        self._read_slices()

    def undo(self) -> None:
        for weight in self.trainable.values():
            weight.requires_grad_(True)
        for weight in self._masters:
            self._slots.swap(weight, weight)

    def plan(self, total_steps: float) -> None:
        self._take(self._pace_for(total_steps))

    def state(self) -> dict[str, Any]:
        return asdict(self.pace)

    def load_state(self, state: dict[str, Any]) -> None:
        if state:  # a checkpoint of 0.1.0 has none, and its settings say it all
            self._take(Pace(**state))

    def note_on_resuming(self, state: dict[str, Any], total_steps: float) -> str | None:
        stored = Pace(**state)
        fresh = self._pace_for(total_steps)
        if stored == fresh:
            return None
        return f"Rotation keeps the turns that this run began with: {stored}. A fresh start would choose {fresh}"

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        replace_tables(optimizer, self._parts)

    def turn_to(self, step: int, optimizer: Optimizer | None = None) -> bool:
        if self.settings.empty_cache and self._device and self._device.type != "cpu":
            torch.accelerator.empty_cache()
        has_changed = self._exchange(step // self.pace.turn, optimizer)
        self._read_slices()  # a checkpoint may have been loaded into their tables
        return has_changed

    def training_step(self) -> AbstractContextManager:
        return self._slices.taking_gradients()

    def after_step(self) -> None:
        for part in self._slices.parts:
            part.write()

    def activate_worst_case(self) -> None:
        super().activate_worst_case()
        parts = self._slices.parts
        without_slice = self._tables - {part.table for part in parts}
        one_of_each = {part.table: part for part in self._parts if part.table in without_slice}
        self._slices.hold([*parts, *one_of_each.values()])
        for table in self._tables:
            table.requires_grad_(False)

    def sliced_shares(self) -> dict[nn.Module, float]:
        shares: dict[nn.Module, float] = defaultdict(float)
        for part in self._slices.parts:
            for owner in part.owners:
                shares[owner] += len(part.weight) / len(part.table)
        return dict(shares)

    def most_active(self) -> int:
        return min(self.settings.budget(self.groups), sum(group.size for group in self.groups))

    def quantization(self) -> tuple[int, int]:
        matrices = sum(weight.numel() for weight in self._quantizable)
        return (max(matrices - self.most_active(), 0), 8) if self.settings.quantize_inactive else (0, 0)

    def metrics(self) -> dict[str, float]:
        return {
            "rotation/active_params": float(sum(group.size for group in self._active)),
            "rotation/active_groups": float(len(self._active)),
            "rotation/coverage": self.schedule.coverage(self._period),
        }

    def description(self) -> str:
        return "\n".join(f"{group.name}: {abridged(group.size)}" for group in self._active)

    def cycles(self, total_steps: float) -> float | None:
        cycles = total_steps / (self.schedule.periods_per_cycle * self.pace.turn)
        return cycles if self._rotates and math.isfinite(cycles) else None

    def summary(self, total_steps: float) -> str | None:
        if not self._rotates:
            return None
        steps = int(self.schedule.periods_per_cycle) * self.pace.turn
        line = f"{self.pace}; a cycle through all weights takes {steps:,} steps"
        cycles = self.cycles(total_steps)
        return line if cycles is None else f"{line}, so the run has {cycles:,.2f} cycles"

    def caution(self, total_steps: float) -> str | None:
        periods = self.schedule.periods_per_cycle
        if math.isinf(periods):
            covered = self.schedule.coverage(0)
            return f"churn is 0, so no cycle is ever completed: only {covered:.0%} of the weights train"
        if total_steps > (periods - 1) * self.pace.turn:
            return None
        steps = int(total_steps)
        covered = self.schedule.coverage(max(steps - 1, 0) // self.pace.turn)
        return (
            f"a cycle of rotation takes {periods * self.pace.turn:,} steps, and in this run's {counted(steps, 'step')} "
            f"only {covered:.0%} of the weights train. For a whole cycle, train longer or {self._remedy(steps)}"
        )

    def _remedy(self, steps: int) -> str:
        """What would fit a cycle into a run of `steps`."""
        fitting_turn = int(steps // self.schedule.periods_per_cycle)
        if fitting_turn and self.settings.every_n_steps:
            return f"lower Rotation's every_n_steps to {fitting_turn}"
        if fitting_turn:  # the run was shortened on resuming
            return "start anew, which chooses shorter turns"
        return "raise Rotation's " + ("max_active_params" if self.pace.churn == 1 else "churn or max_active_params")

    @property
    def _rotates(self) -> bool:
        return 1 < self.schedule.periods_per_cycle < math.inf

    def _pace_for(self, total_steps: float) -> Pace:
        settings = self.settings
        if settings.every_n_steps:
            return Pace(settings.every_n_steps, 1.0 if settings.churn is None else settings.churn)
        return pace_for(total_steps, self._schedule_for, settings.churn)

    def _take(self, pace: Pace) -> None:
        self.pace = pace
        self.schedule = self._schedule_for(pace.churn)

    def _exchange(self, period: int, optimizer: Optimizer | None) -> bool:
        before = self._active
        now = self._groups_at(period)
        self._period = period
        if now == before:
            return False
        self._active = now
        leaving = [group for group in before if group not in now]
        entering = [group for group in now if group not in before]
        for weight in (weight for group in leaving for weight in group.weights):
            # A weight that returns later starts afresh, with the bias correction of a first step.
            if optimizer is not None:
                optimizer.state.pop(weight, None)
            weight.grad = None
        for part in _parts_of(leaving):
            part.release()
        self._slices.hold(_parts_of(now))
        for weight in _whole_weights(leaving):  # first, to free their memory
            weight.requires_grad_(False)
            self._place_weight(weight)
        for weight in _whole_weights(entering):
            weight.requires_grad_(True)
            self._place_weight(weight)
        return True

    def _groups_at(self, period: int) -> list[Group]:
        return [self.groups[index] for index in sorted(self.schedule.active(period))]

    def _read_slices(self) -> None:
        if self._device is not None:
            for part in self._slices.parts:
                part.read(self._device)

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
        if weight in self._tables:
            master = weight.data  # its slices are written to it, so it cannot stay in the narrower dtype of its file
        folder = self.settings.masters_folder
        weight.data = master.cpu() if folder is None else _mapped(weight.data, Path(folder).expanduser())


def _parts_of(groups: list[Group]) -> list[TableSlice]:
    return [group.part for group in groups if group.part]


def _whole_weights(groups: list[Group]) -> set[nn.Parameter]:
    return {weight for group in groups if not group.part for weight in group.weights}


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that is mapped from a deleted file, so its disk space is freed with it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        # Written, not assigned through the mapping, so that a full disk is an error and not a crash.
        file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
