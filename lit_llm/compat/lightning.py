"""Private names of Lightning."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import lightning as L
import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch.optim import Optimizer


def attached_trainer(module: L.LightningModule) -> L.Trainer | None:
    """`module.trainer` raises an error where there is no Trainer."""
    return module._trainer


def set_device(module: L.LightningModule, device: torch.device) -> None:
    """Make `module.device` right for a sharded model. The public way, `module.to`, would move the whole model."""
    module._device = device


def validation_is_due(trainer: L.Trainer) -> bool:
    """Whether the step that has just ended will be validated. No public hook is told so ahead."""
    loop = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)  # type: ignore[arg-type]


def is_stopping(trainer: L.Trainer) -> bool:
    """Whether this step is the last. `should_stop` alone is only a wish, until `min_steps` and `min_epochs` are met."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def forget_training_metric(trainer: L.Trainer, name: str) -> None:
    """Lightning goes on writing a metric's last value at each step, until the epoch ends."""
    results = trainer.fit_loop.epoch_loop._results
    for key in [key for key, result in results.items() if result.meta.name == name]:
        del results[key]
    trainer.callback_metrics.pop(name, None)
    trainer.logged_metrics.pop(name, None)


def forks_or_spawns(strategy: Strategy) -> bool:
    """Whether the ranks are children of a process that does not train itself, as in a notebook."""
    return isinstance(strategy, DDPStrategy) and strategy._start_method != "popen"


def collective_timeout(strategy: Strategy | str) -> timedelta:
    """A strategy takes its timeout as an argument, and does not show it again."""
    return (strategy._timeout if isinstance(strategy, DDPStrategy) else None) or default_pg_timeout


def ddp_arguments(strategy: DDPStrategy) -> dict[str, Any]:
    """The strategy's own dict of arguments for `DistributedDataParallel`, which can be changed until it wraps."""
    return strategy._ddp_kwargs


def run_closure(strategy: Strategy, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    """Run an optimizer's closure and then the hooks that come before its step, without taking that step."""
    assert strategy.lightning_module is not None
    return strategy.precision_plugin._wrap_closure(strategy.lightning_module, optimizer, closure)
