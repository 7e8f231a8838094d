"""Optimizers and learning-rate schedules."""

import inspect
import math
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn

from lit_llm.errors import UserError, first_line, require
from lit_llm.extras import require_package

ADAMW_8BIT = "adamw_8bit"

Shape = Literal["constant", "linear", "cosine"]


@dataclass(frozen=True)
class OptimizerOptions:
    """The optimizer. A setting that is left out takes the optimizer's own default.

    Attributes:
        name: `adamw`, `adamw_8bit`, `sgd`, any other class of `torch.optim`, or the import path of one.
        lr: The peak learning rate. By default, one that suits the objective and the tuning.
        weight_decay: The weight decay, which never applies to norms and biases.
        betas: For Adam and its relatives.
        eps: For Adam and its relatives.
        momentum: For SGD.
        args: Any other arguments of the optimizer.
    """

    name: str = "adamw"
    lr: float | None = None
    weight_decay: float = 0.0
    betas: tuple[float, float] | None = None
    eps: float | None = None
    momentum: float | None = None
    args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require(self.lr is None or 0 <= self.lr < math.inf, f"optimizer.lr must be 0 or more, not {self.lr}")
        require(self.weight_decay >= 0, f"optimizer.weight_decay must be 0 or more, not {self.weight_decay}")
        has_idle_decay = (self.args or {}).get("weight_decay", self.weight_decay) != self.weight_decay
        require(not has_idle_decay, "optimizer.args.weight_decay has no effect; set optimizer.weight_decay")
        require(
            self.name.lower() != "lbfgs",
            "optimizer.name: LBFGS repeats a step's forward passes, which is not supported",
        )

    def check(self) -> None:
        """Build a tiny optimizer, so that a wrong setting shows before a model is loaded."""
        self.group_settings(lr=1e-3)

    def group_settings(self, lr: float) -> dict[str, Any]:
        """The settings of a parameter group with weight decay, defaults included."""
        (group,) = self.build([([nn.Parameter(torch.zeros(1, 1))], True)], lr, fused=False).param_groups
        return {key: value for key, value in group.items() if key != "params"}

    def build(self, weights: Sequence[tuple[list[Any], bool]], lr: float, fused: bool) -> torch.optim.Optimizer:
        """The optimizer. Each item of `weights` is a parameter group, and whether weight decay applies to it."""
        kind = self._class()
        named = {"betas": self.betas and tuple(self.betas), "eps": self.eps, "momentum": self.momentum}
        arguments = {name: value for name, value in named.items() if value is not None} | (self.args or {})
        accepted = inspect.signature(kind).parameters
        if fused and "fused" in accepted and "foreach" not in arguments:
            arguments.setdefault("fused", True)
        require("weight_decay" in accepted or not self.weight_decay, f"optimizer: {self.name} takes no weight_decay")

        groups = [
            {"params": params, "weight_decay": self.weight_decay if decays else 0.0}
            for params, decays in weights
            if params
        ]
        require(groups, "the model has no weight to train: all are frozen")
        try:
            return kind(groups, lr=lr, **arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"optimizer: {first_line(error)}") from error

    def _class(self) -> Any:
        if self.name.lower() == ADAMW_8BIT:
            require_package("bitsandbytes", ADAMW_8BIT)
            return pkgutil.resolve_name("bitsandbytes.optim.AdamW8bit")
        known = {name.lower(): kind for name, kind in vars(torch.optim).items() if _is_optimizer(kind)}
        try:
            kind = pkgutil.resolve_name(self.name) if "." in self.name else known.get(self.name.lower())
        except (ImportError, AttributeError, ValueError):
            kind = None
        names = ", ".join(sorted([*known, ADAMW_8BIT]))
        require(_is_optimizer(kind), f'optimizer.name "{self.name}" is unknown; use {names}')
        return kind


def _is_optimizer(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer


def by_decay(weights: dict[str, nn.Parameter]) -> tuple[list[str], list[str]]:
    """The names of the weights with weight decay, and without. Checkpoints index optimizer state in this order."""
    decaying = [name for name, weight in weights.items() if _decays(name, weight)]
    return decaying, [name for name, weight in weights.items() if not _decays(name, weight)]


def _decays(name: str, weight: nn.Parameter) -> bool:
    """Norms and biases are vectors, except where a model stacks one for each head or expert."""
    module, _, attribute = name.rpartition(".")
    return weight.ndim > 1 and "bias" not in attribute and "norm" not in module.rpartition(".")[2].lower()


@dataclass(frozen=True)
class ScheduleOptions:
    """How the learning rate changes over the run.

    Attributes:
        name: The shape after the warm-up.
        warmup_steps: Steps over which the learning rate rises to its peak.
        warmup_ratio: The warm-up as a fraction of the run's steps, in place of `warmup_steps`.
        min_lr: The learning rate of the last step, for `linear` and `cosine`.
    """

    name: Shape = "cosine"
    warmup_steps: int = 0
    warmup_ratio: float = 0.0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        shapes = get_args(Shape)
        require(self.name in shapes, f'schedule.name "{self.name}" is unknown; use {", ".join(shapes)}')
        require(self.warmup_steps >= 0 and self.min_lr >= 0, "schedule.warmup_steps and min_lr cannot be negative")
        require(0 <= self.warmup_ratio <= 1, f"schedule.warmup_ratio is from 0 to 1, not {self.warmup_ratio}")
        require(not (self.warmup_steps and self.warmup_ratio), "set schedule.warmup_steps or warmup_ratio, not both")
        require(not (self.min_lr and self.name == "constant"), "schedule.min_lr has no effect on a constant schedule")

    @property
    def needs_total(self) -> bool:
        return self.name != "constant" or self.warmup_ratio > 0

    def warmup(self, total: float) -> int:
        return math.ceil(round(self.warmup_ratio * total, 6)) if self.warmup_ratio else self.warmup_steps

    def rate(self, peak: float, step: int, total: float) -> float:
        """The learning rate of `step`, counted from 1, in a run of `total` steps."""
        peak_step = max(self.warmup(total), 1)
        if step <= peak_step or self.name == "constant":
            return peak * min(step / peak_step, 1)
        # A step at rate 0 would be wasted, so a floor of 0 is reached just after the last one.
        end = total if self.min_lr else total + 1
        progress = min((step - peak_step) / max(end - peak_step, 1), 1)
        remaining = 1 - progress if self.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.min_lr + (peak - self.min_lr) * remaining
