"""`lit-llm fit` ends without moving anything, and a stock Trainer ends as Lightning has it."""

from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import strategy as lightning_strategy
from transformers import LlamaForCausalLM

from lit_llm import SFTData, SFTModule
from tests.ranks import on_ranks
from tests.running import command, trainer
from tests.strategies.runs import line

pytestmark = pytest.mark.usefixtures("rows")


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def fit_command(arguments):
    """Runs it, and gives its Trainer."""
    with spy(L.Trainer, "fit") as fit:
        assert command(f"{arguments} --trainer.default_root_dir run") == 0
    return fit.call_args.args[0]


def ends_in_place(arguments):
    with spy(torch.nn.Module, "cpu") as move_weights, spy(lightning_strategy, "_optimizers_to_device") as move_state:
        stock = fit_command(arguments)

    assert not move_weights.called
    assert not move_state.call_args.args[0]
    assert not stock.optimizers[0].state
    assert all(weight.grad is None for weight in stock.lightning_module.parameters())
    assert torch.load("run/checkpoints/last.ckpt")["optimizer_states"][0]["state"]


def test_one_device_moves_nothing_and_frees_the_optimizer_s_state(llama):
    ends_in_place(line(llama))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_so_does_every_ddp_rank(strategy, llama):
    on_ranks(2, partial(ends_in_place, f"{line(llama)} --trainer.devices 2 --trainer.strategy {strategy}"))


def test_a_stock_trainer_keeps_its_state_and_can_go_on(llama):
    module = SFTModule(llama)
    data = SFTData("chats.jsonl", global_batch_size=4, holdout=2)
    stock = trainer()

    stock.fit(module, datamodule=data)
    assert stock.optimizers[0].state
    (first,) = stock.validate(module, datamodule=data, verbose=False)
    stock.fit_loop.max_epochs = 2
    stock.fit(module, datamodule=data)
    (second,) = stock.validate(module, datamodule=data, verbose=False)

    assert stock.global_step == 4
    assert second["val/loss"] < first["val/loss"]


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("more", ["", "--export.checkpoint best"])
def test_the_weights_stay_on_the_gpu_and_the_export_is_checked_there(tuning, more, llama):
    on_one_gpu = "--trainer.accelerator cuda --trainer.devices 1"

    with spy(LlamaForCausalLM, "forward") as forward:
        stock = fit_command(f"{line(llama, tuning=tuning)} {on_one_gpu} --export.dtype bfloat16 {more}")

    assert all(weight.is_cuda for weight in stock.lightning_module.parameters())
    inputs = [call.kwargs["input_ids"] for call in forward.call_args_list if "input_ids" in call.kwargs]
    assert {ids.device.type for ids in inputs} == {"cuda"}
