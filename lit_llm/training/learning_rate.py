"""Sets the learning rate of each step, and decides which of the optimizer's settings a checkpoint restores."""

from typing import Any

import torch
from torch.optim import Optimizer

from lit_llm.module_settings import ModuleSettings


class LearningRate:
    """Made when the optimizer is configured, and before a checkpoint is loaded into it.

    Without `follows_schedule`, the optimizer is a subclass's own, and its rate is left alone.
    """

    def __init__(self, optimizer: Optimizer, settings: ModuleSettings, follows_schedule: bool) -> None:
        self._optimizer = optimizer
        self._settings = settings
        self._follows_schedule = follows_schedule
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
        """Our optimizer gets only its moments from a checkpoint, so that a change to its settings takes effect."""
        groups = zip(saved["param_groups"], optimizer.param_groups, strict=True)
        saved["param_groups"] = [
            was | now | {"params": was["params"]} if self._follows_schedule else now | was for was, now in groups
        ]


def _let_go_of_file(optimizer: Optimizer) -> None:
    """On a CPU the loaded moments are still mapped from the checkpoint, which Windows could then not replace."""
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items() if torch.is_tensor(value) and value.is_cpu})
