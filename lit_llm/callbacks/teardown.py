"""Ends a fit without Lightning's copy of the weights and the optimizer's state to the CPU."""

import gc
from collections.abc import Callable
from functools import partial
from unittest import mock

import lightning as L
from lightning.pytorch.strategies import Strategy

from lit_llm.strategies.names import backend_of


class TeardownInPlace(L.Callback):
    """Leaves the weights on their device for the export, and frees the gradients and the optimizer's state.

    It is for a Trainer that fits only once. The strategies that shard move nothing anyway, and export from their state.
    """

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if not backend_of(strategy).shards:
            strategy.teardown = partial(_without_moving, strategy, strategy.teardown)  # type: ignore[method-assign]

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if backend_of(trainer.strategy).shards:
            return
        pl_module.zero_grad(set_to_none=True)
        for optimizer in trainer.optimizers:
            optimizer.zero_grad(set_to_none=True)
            optimizer.state.clear()
        gc.collect()  # DDP's buckets are held by a cycle


def _without_moving(strategy: Strategy, teardown: Callable[[], None]) -> None:
    """`Strategy.teardown` has no setting for this, and the Trainer chooses the strategy's class itself under `auto`."""
    optimizers = strategy.optimizers
    strategy.optimizers = []
    try:
        with mock.patch.object(strategy.lightning_module, "cpu"):
            teardown()
    finally:
        strategy.optimizers = optimizers
