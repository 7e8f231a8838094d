from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_llm.compat import lightning as compat
from tests.running import trainer


def test_a_module_has_a_trainer_only_once_one_is_attached():
    module = BoringModel()
    assert compat.attached_trainer(module) is None

    module.trainer = stock = trainer()

    assert compat.attached_trainer(module) is stock


def test_a_module_s_device_can_be_set_without_moving_it():
    module = BoringModel()

    compat.set_device(module, torch.device("meta"))

    assert (module.device.type, module.layer.weight.device.type) == ("meta", "cpu")


def test_a_validation_is_known_before_it_starts():
    due = []

    class Asking(L.Callback):
        def on_train_batch_end(self, stock, *_):
            due.append(compat.validation_is_due(stock))

    trainer(max_steps=4, val_check_interval=2, limit_val_batches=1, callbacks=[Asking()]).fit(BoringModel())

    assert due == [False, True, False, True]


@pytest.mark.parametrize(("method", "expected"), [("popen", False), ("fork", True), ("spawn", True)])
def test_how_ranks_start_is_known(method, expected):
    assert compat.forks_or_spawns(DDPStrategy(start_method=method)) is expected


def test_a_strategy_s_timeout_and_ddp_arguments_are_found():
    strategy = DDPStrategy(timeout=timedelta(minutes=7), static_graph=True)

    compat.ddp_arguments(strategy)["bucket_cap_mb"] = 1

    assert compat.collective_timeout(strategy) == timedelta(minutes=7)
    assert compat.collective_timeout("auto") == timedelta(minutes=30)
    assert compat.ddp_arguments(strategy) == {"static_graph": True, "bucket_cap_mb": 1}


def test_a_closure_runs_with_the_hooks_that_come_before_a_step():
    calls = []

    class Stepless(SingleDeviceStrategy):
        def optimizer_step(self, optimizer, closure, **_):
            return compat.run_closure(self, optimizer, closure)

    class Recording(BoringModel):
        def on_before_optimizer_step(self, optimizer):
            calls.append(self.layer.weight.grad is not None)

        def configure_gradient_clipping(self, *_, **__):
            calls.append("clipping")

    module = Recording()
    before = module.layer.weight.detach().clone()

    trainer(strategy=Stepless(), max_steps=1, limit_val_batches=0).fit(module)

    assert calls == [True, "clipping"]
    assert module.layer.weight.equal(before)
