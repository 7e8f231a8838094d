"""Partial rotation: every weight trains, but only a bounded set at a time."""

import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.extras import require_package
from lit_llm.model.loading import ModelSource
from lit_llm.terminal import counted, warn
from lit_llm.tuning.base import Tuning, tuned
from lit_llm.tuning.rotating_set import RotatingSet
from lit_llm.tuning.rotation_groups import Group, groups_of, with_slices

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}
_RELEASED_TURN = 50  # the default of every_n_steps in 0.1.0
# A narrow model takes a higher learning rate. The limit was measured at a width of 576.
_WIDE = 1920
_MOST_FOR_NARROW = 10 / 3


@dataclass
class Rotation(Tuning):
    """Train every weight in turn, with gradients and optimizer state for the active set only.

    Attributes:
        max_active_params: The budget, as in 400M or 1.5B. By default a quarter of the model, or an eighth with
            `quantize_inactive`, and at least its largest group.
        every_n_steps: Optimizer steps between exchanges. By default this follows from the run's length. If it is set,
            neighbouring layers are active together, the embeddings and the head stay whole, the default budget is a
            tenth, and the default learning rate is five times Full's.
        churn: The share of the active set that leaves at an exchange, from 0 to 1. By default a quarter, or more in a
            run too short for a cycle; with `every_n_steps`, 1.
        quantize_inactive: Keep inactive matrices as int8 on the device, and their master weights on the CPU.
        masters_folder: Map those master weights from files in this folder, instead of holding them in CPU memory.
        train_non_linear: Rotate the embeddings, the head and the norms too.
        empty_cache: Free the GPU's cached memory before every step, which is slower.
    """

    max_active_params: int | float | str | None = None
    every_n_steps: int | None = None
    churn: float | None = None
    quantize_inactive: bool = False
    masters_folder: str | None = None
    train_non_linear: bool = True
    empty_cache: bool = False

    lr_factor: ClassVar[float] = 5.0  # with every_n_steps
    changes_active_set: ClassVar[bool] = True
    of_the_machine: ClassVar[tuple[str, ...]] = ("masters_folder", "empty_cache")

    def __post_init__(self) -> None:
        self.max_active_params = None if self.max_active_params is None else _parse_count(self.max_active_params)
        has_steps = self.every_n_steps is None or self.every_n_steps >= 1
        require(has_steps, f"Rotation's every_n_steps must be at least 1, not {self.every_n_steps}")
        if self.every_n_steps and self.churn is None:
            self.churn = 1.0
        require(0 <= (self.churn or 0) <= 1, f"Rotation's churn is a share from 0 to 1, not {self.churn}")
        require(self.quantize_inactive or not self.masters_folder, "Rotation's masters_folder needs quantize_inactive")
        if self.quantize_inactive:
            require_package("bitsandbytes", "quantize_inactive")

    @property
    def quantizes(self) -> bool:
        return self.quantize_inactive

    @property
    def _parts_of_model(self) -> int:
        """The default budget is one of so many. With int8, an eighth keeps the device under 3 bytes a parameter."""
        if self.every_n_steps:
            return 10
        return 8 if self.quantize_inactive else 4

    def apply(self, model: PreTrainedModel, new_tokens: list[int]) -> PreTrainedModel:
        if new_tokens and not self.train_non_linear:
            warn(f"the embeddings of {counted(len(new_tokens), 'new token')} stay untrained; set train_non_linear")
        return model

    def lr_factor_for(self, source: ModelSource) -> float:
        """A weight that trains for an eighth of the steps needs eight times the rate to get as far."""
        if self.every_n_steps or self.lr_factor != Rotation.lr_factor:  # a subclass may have its own
            return self.lr_factor
        model, _ = tuned(source.meta_model(), self, [])
        groups = self.groups(model)
        share = min(self.budget(groups) / sum(group.size for group in groups), 1)
        if share == 1 or self.churn == 0:  # the same weights train at every step, as under Full
            return 1
        width = model.get_input_embeddings().weight.shape[1]
        return round(min(max(_WIDE / width, 1), _MOST_FOR_NARROW) / share)

    def resuming(self, saved: dict[str, Any]) -> Self:
        was_released_default = saved.get("init_args", {}).get("every_n_steps") == _RELEASED_TURN
        if self.every_n_steps is None and was_released_default:
            return replace(self, every_n_steps=_RELEASED_TURN)
        return self

    def active_set(self, model: PreTrainedModel, seed: int) -> RotatingSet:
        return RotatingSet(model, self, seed)

    def groups(self, model: PreTrainedModel) -> list[Group]:
        groups = groups_of(model, self.train_non_linear)
        require(groups, "Rotation finds no weights to train in this model")
        holds_all = int(self.max_active_params or 0) >= sum(group.size for group in groups)
        return groups if self.every_n_steps or holds_all else with_slices(groups, model)

    def budget(self, groups: list[Group]) -> int:
        largest = max(groups, key=lambda group: group.size)
        share = sum(group.size for group in groups) // self._parts_of_model
        budget = int(self.max_active_params or max(share, largest.size))
        in_millions = f" ({math.ceil(largest.size / 1e5) / 10}M)" if largest.size > 1e6 else ""
        could_be_sliced = self.every_n_steps and largest.name in ("embeddings", "head")
        remedy = ". Without every_n_steps, that group is cut into slices" if could_be_sliced else ""
        require(
            budget >= largest.size,
            f"max_active_params is {budget:,}, below the largest group ({largest.name}); "
            f"the least budget that works is {largest.size}{in_millions}{remedy}",
        )
        return budget


def _parse_count(written: float | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d+)?) ?([KMB]?)", re.sub("[_,]", "", str(written).strip().upper()))
    count = int(Decimal(found[1]) * _UNITS[found[2]]) if found else 0
    require(count >= 1, f"max_active_params is a count such as 30000000, 400M or 1.5B, not {written}")
    return count
