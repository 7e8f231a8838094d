import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.flop_counter import FlopCounterMode

from lit_llm import FeedbackData, KTOModule, SFTData, SFTModule, UserError
from lit_llm.batch import Example, Tokens
from lit_llm.callbacks import throughput
from lit_llm.callbacks.throughput import Throughput, peak_flops
from lit_llm.data.packing import Packer
from lit_llm.tuning.active import ActiveSet
from tests import tiny
from tests.running import fit


def test_mfu_is_the_steps_work_over_its_time_and_the_peak(llama, rows, monkeypatch):
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=itertools.count(step=2).__next__))
    formulas = {}
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = lambda x, weight, *_, **__: 2 * x.numel() * weight[0]
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    tokens = []

    def train_only_the_last_layer(trainer, module, step, index):
        module.model.requires_grad_(False).model.layers[-1].mlp.down_proj.requires_grad_(True)
        tokens.append(step.tokens)
        counter.__enter__()

    def thaw(trainer, module, *_):
        counter.__exit__(None, None, None)
        module.model.requires_grad_(True)

    rotation = LambdaCallback(on_train_batch_start=train_only_the_last_layer, on_train_batch_end=thaw)
    module = SFTModule(llama, config_overrides={"intermediate_size": 2048}, random_init=True)
    data = SFTData("chats.jsonl", global_batch_size=4, micro_batch_tokens=200)
    curves = fit(module, data, max_steps=1, callbacks=[rotation, Throughput(peak_tflops=0.001)])

    # torch's counter does not know the CPU's attention kernel, which is little beside so wide an MLP.
    assert curves["perf/mfu"] == pytest.approx([counter.get_total_flops() / 2 / 1e9], rel=0.02)
    assert curves["perf/tokens_per_second"] == [tokens[0] / 2]


@pytest.mark.slow
def test_mfu_counts_a_step_s_forward_pass_without_gradients_and_not_validation_s(llama, feedback, monkeypatch):
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    counter = FlopCounterMode(display=False)
    counted = []

    def stop(*_):
        counter.__exit__(None, None, None)
        counted.append(counter.get_total_flops() / 1e9)

    counting = LambdaCallback(on_train_batch_start=lambda *_: counter.__enter__(), on_train_batch_end=stop)
    wide = {"config_overrides": {"intermediate_size": 2048}, "random_init": True, "kernels": "plain"}
    data = FeedbackData("feedback.jsonl", val_sources="feedback.jsonl", global_batch_size=2)
    callbacks = [counting, Throughput(peak_tflops=0.001)]

    curves = fit(KTOModule(llama, **wide), data, max_steps=2, val_check_interval=1, callbacks=callbacks)

    assert curves["perf/mfu"] == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize(("replicas", "stages", "share"), [(8, 1, 1), (2, 1, 1 / 4), (2, 2, 1 / 2)])
def test_ranks_that_get_the_same_batches_share_their_work(replicas, stages, share):
    backend = SimpleNamespace(ranks=8, data_ranks=replicas, pipeline_stages=stages)
    model = tiny.model(num_hidden_layers=0)
    model.model.norm = torch.nn.Linear(32, 32)
    batch = Packer().pack([Example((Tokens(np.arange(11), np.arange(11) > 0),))])

    flops = throughput._own_flops(ActiveSet(model), [batch], backend)

    assert flops == share * 6 * 10 * (32 * 32 + (32 * 264 if stages == 1 else 0))


def test_there_is_no_mfu_where_the_peak_is_unknown(llama, rows):
    curves = fit(SFTModule(llama), SFTData("chats.jsonl"))

    assert {tag for tag in curves.points if "perf" in tag} == {"perf/tokens_per_second", "perf/peak_memory_gb"}


@pytest.mark.parametrize(
    ("card", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16-mixed", 989.4),
        ("NVIDIA H200", "bf16-true", 989.4),
        ("NVIDIA A100-SXM4-80GB", "16-mixed", 312),
        ("NVIDIA L4", "bf16-mixed", 121),
        ("Tesla T4", "16-mixed", 65),
        ("Tesla T4", "bf16-mixed", None),
        ("NVIDIA L40S", "bf16-mixed", None),
        ("NVIDIA RTX A4000", "bf16-mixed", None),
        ("NVIDIA H100 80GB HBM3", "transformer-engine", None),
        ("A card of the future", "bf16-mixed", None),
    ],
)
def test_a_cards_peak_is_known_or_quietly_not(card, precision, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)

    with warnings.catch_warnings(record=True, action="always") as warned:
        peak = peak_flops(torch.device("cuda"), precision)

    assert peak == (tflops and pytest.approx(tflops * 1e12)) and not warned


def test_lightning_still_takes_an_l40s_for_an_l4(monkeypatch):
    """When this fails, look whether its table can be trusted with more cards."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA L40S")

    assert throughput.get_available_flops(torch.device("cuda"), torch.bfloat16) == 121e12


def test_a_peak_must_be_positive():
    with pytest.raises(UserError, match="peak_tflops must be above 0"):
        Throughput(peak_tflops=0)


@pytest.mark.gpu
def test_mfu_on_a_card_is_a_share(llama, rows):
    if peak_flops(torch.device("cuda"), "16-mixed") is None:
        pytest.skip("this card's peak is unknown")

    curves = fit(SFTModule(llama), SFTData("chats.jsonl"), accelerator="cuda", devices=1, precision="16-mixed")

    assert 0 < curves["perf/mfu"][0] < 1
