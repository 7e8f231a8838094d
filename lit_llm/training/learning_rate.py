"""Sets the learning rate of each step, and decides which of the optimizer's settings a checkpoint restores."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from lit_llm import terminal
from lit_llm.errors import require
from lit_llm.module_settings import ModuleSettings


class LearningRate:
    """Made when the optimizer is configured, and before a checkpoint is loaded into it.

    Without `follows_schedule`, the optimizer is a subclass's own, and its rate is left alone.
    """

    def __init__(
        self, optimizer: Optimizer, settings: ModuleSettings, *, follows_schedule: bool, has_scheduler: bool
    ) -> None:
        self._optimizer = optimizer
        self._settings = settings
        self._follows_schedule = follows_schedule
        self._has_scheduler = has_scheduler
        rates = (group["lr"] for group in optimizer.param_groups)
        self._own_peaks = {index: rate for index, rate in enumerate(rates) if rate != settings.lr}
        if isinstance(optimizer, Optimizer):  # DeepSpeed's is none, and its strategy restores only the moments
            optimizer.register_load_state_dict_pre_hook(self._merge_settings)
            optimizer.register_load_state_dict_post_hook(_let_go_of_file)

    def set(self, step: int, total_steps: float) -> None:
        if self._follows_schedule:
            for index, group in enumerate(self._optimizer.param_groups):
                peak = self._own_peaks.get(index, self._settings.lr)
                group["lr"] = self._settings.schedule.rate(peak, step, total_steps)

    def _merge_settings(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A change to the optimizer's settings takes effect, unless a scheduler's own state has a part in them."""
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
        ]
        problem = "the checkpoint's optimizer has other groups of weights than that of configure_optimizers"
        require(sizes[0] == sizes[1], f"{problem}; restore it to resume, or export the checkpoint and start anew")
        # A group may hold state beside its settings, such as Prodigy's estimate of the distance.
        renewed = set() if self._has_scheduler else {"lr", "weight_decay", *_argument_names(optimizer)}
        merged = []
        for was, now in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            if not self._follows_schedule:
                self._name_own_rate(was, now)
            merged.append(now | was | {key: now[key] for key in renewed & now.keys()})
        saved["param_groups"] = merged

    def _name_own_rate(self, was: dict[str, Any], now: dict[str, Any]) -> None:
        key = "initial_lr" if self._has_scheduler else "lr"
        if key in was and key in now and was[key] != now[key]:
            outcome = "the old one stays, with its scheduler's state" if self._has_scheduler else "the new one applies"
            terminal.warn(f"the rate of the module's own optimizer was {was[key]:g} and is {now[key]:g}; {outcome}")


def _argument_names(optimizer: Optimizer) -> set[str]:
    kinds = [kind for kind in type(optimizer).__mro__ if issubclass(kind, Optimizer)]
    return {name for kind in kinds for name in inspect.signature(kind).parameters} - {"params"}


def _let_go_of_file(optimizer: Optimizer) -> None:
    """On a CPU the loaded moments are still mapped from the checkpoint, which Windows could then not replace."""
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items() if torch.is_tensor(value) and value.is_cpu})
