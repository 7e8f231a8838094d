"""QLoRA under FSDP."""

from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from safetensors.torch import load_file

from lit_llm import FSDP, LoRA, SFTData, SFTModule
from lit_llm.model.quantized_tensor import QuantizedTensor, stored_tensors
from tests import tiny
from tests.adapters import quantised
from tests.export.runs import WIDE
from tests.ranks import on_ranks
from tests.running import assert_same_folders, command, rarely, trainer, weights
from tests.strategies.runs import alone, line, overlay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rows", "pairs")]

INTO = "--trainer.default_root_dir run"
INT4 = "--model.tuning.quantize int4"


@pytest.mark.parametrize(
    ("ranks", "objective", "model", "more"),
    [
        (2, "sft", "llama", f"{INT4} --model.gradient_checkpointing true"),
        (2, "dpo", "nf4", ""),
        rarely(3, "sft", "llama", "--model.tuning.quantize int8 --model.tuning.use_dora true"),
        rarely(2, "dpo", "qwen3_moe", INT4),
        rarely(3, "sft", "int8", ""),
        rarely(2, "sft", "llama", f"{INT4} --export.merge_into original"),
    ],
)
def test_ranks_give_one_process_s_losses_and_weights(ranks, objective, model, more):
    if model in tiny.FAMILIES:
        tiny.saved("model", model)
    else:
        quantised(tiny.saved("base", **WIDE), "model", model)
    arguments = f"{line('model', objective, 'lora')} {more}"

    on_ranks(ranks, f"{arguments} {overlay('fsdp')} {INTO}")

    Path("cache").rename("cache-of-ranks")
    assert_same_folders("run", alone(arguments))
    adapters = (load_file(f"{folder}/adapter/adapter_model.safetensors") for folder in ("run", "alone"))
    torch.testing.assert_close(*adapters, rtol=0, atol=2e-5)


@pytest.mark.exhaustive
def test_a_run_goes_from_one_process_to_offloaded_shards_and_exports_from_them(llama):
    arguments = f"{line(llama, tuning='lora')} {INT4}"
    alone(f"{arguments} --trainer.max_steps 2", "run")

    on_ranks(2, f"{arguments} --trainer.strategy fsdp_cpu_offload {INTO} --ckpt_path last")

    assert command("export run again/model") == 0
    expected = weights(alone(arguments))
    for folder in ("run", "again"):
        torch.testing.assert_close(weights(folder), expected)


class CountBytes(L.Callback):
    def on_train_batch_end(self, _, module, *__):
        weights = list(module.model.parameters())
        rounded = [weight for weight in weights if isinstance(weight, QuantizedTensor)]
        shards = sum(one.to_local().nbytes for name, one in module.named_parameters() if "quantized_bytes" in name)
        assert not any(one.numel() for weight in rounded for one in stored_tensors(weight))
        # Half of: 4 bits a weight, and a byte of scale for every 64.
        assert shards == sum(weight.numel() for weight in rounded) * (1 / 2 + 1 / 64) / 2 > 0


def fit_in_bf16(base):
    stock = trainer(strategy=FSDP(), devices=2, precision="bf16-mixed", max_epochs=3, callbacks=[CountBytes()])
    stock.fit(SFTModule(base, tuning=LoRA(quantize="int4"), optimizer={"lr": 0.02}), datamodule=SFTData("chats.jsonl"))
    if stock.is_global_zero:
        torch.save(stock.logger["train/loss"], "losses.pt")


def test_each_rank_holds_half_of_the_quantised_bytes_and_bf16_leaves_them_whole():
    base = tiny.saved("base", **WIDE)
    stock = trainer(precision="bf16-mixed", max_epochs=3)

    on_ranks(2, partial(fit_in_bf16, base))

    stock.fit(SFTModule(base, tuning=LoRA(quantize="int4"), optimizer={"lr": 0.02}), datamodule=SFTData("chats.jsonl"))
    assert torch.load("losses.pt") == pytest.approx(stock.logger["train/loss"], abs=0.02)
