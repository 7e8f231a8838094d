"""What changes a run's time, and never its result."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from lit_llm import DPOModule, Full, LoRA, PreferenceData, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import CONFIGS, SGD, assert_same_run, fit


def in_order():
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False)


@pytest.mark.parametrize("attention", ["sdpa", "plain"])
def test_each_kind_of_attention_gives_a_plain_loop_s_run(attention, llama, rows):
    module, expected = SFTModule(llama, attention=attention, **SGD), AutoModelForCausalLM.from_pretrained(llama)

    assert_same_run(fit(module, in_order()), module.model, plain.train(expected, rows, 4), expected)
    assert module.supports_trees == (attention == "sdpa")


@pytest.mark.parametrize(
    ("family", "attention", "reason"),
    [("llama", "flash", "it needs a CUDA device"), ("jamba", "sdpa", "its recurrent layers")],
)
def test_a_kernel_that_is_named_and_cannot_serve_is_refused(family, attention, reason, rows):
    with pytest.raises(UserError, match=f"attention: {attention} is not supported: {reason}"):
        fit(SFTModule(tiny.saved("model", family), attention=attention), in_order())


@pytest.mark.gpu
def test_flash_attention_trains_when_it_is_named(llama, rows):
    module = SFTModule(llama, attention="flash")

    losses = fit(module, in_order(), accelerator="cuda", devices=1, precision="bf16-mixed")["train/loss"]

    assert losses[0] == pytest.approx(plain.sft_loss(tiny.model(), rows[:4]).item(), rel=0.02)


def test_a_number_checkpoints_only_every_so_many_layers(rows):
    model, expected, calls = tiny.model(num_hidden_layers=5), tiny.model(num_hidden_layers=5), Counter()
    module = SFTModule(model, tokenizer=tiny.tokenizer(), gradient_checkpointing=2, **SGD)

    def count(*_):
        for number, layer in enumerate(model.model.layers):
            layer.mlp.register_forward_pre_hook(lambda *_, number=number: calls.update([number]))

    curves = fit(module, in_order(), callbacks=[LambdaCallback(on_train_start=count)])

    assert [calls[number] for number in range(5)] == [6, 3, 6, 3, 6]
    assert_same_run(curves, model, plain.train(expected, rows, 4), expected)


class Waits(TorchFunctionMode):
    """Notes the calls that need a tensor's values on the host."""

    NAMES = frozenset(
        [
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "unique",
            "masked_select",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
        ]
    )

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("tuning", [Full(), LoRA()], ids=["full", "lora"])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_nothing_waits_for_the_device_until_the_update_is_under_way(objective, tuning, llama, rows, pairs):
    kind, data, file = (SFTModule, SFTData, "chats") if objective == "sft" else (DPOModule, PreferenceData, "pairs")
    waits = Waits()
    hooks = LambdaCallback(
        on_train_start=lambda trainer, _: trainer.optimizers[0].register_step_post_hook(
            lambda *_: waits.__exit__(None, None, None)
        ),
        on_train_batch_start=lambda *_: waits.__enter__(),
    )

    curves = fit(kind(llama, tuning=tuning), data(f"{file}.jsonl", micro_batch_tokens=200), callbacks=[hooks])

    assert curves["train/loss"] and waits.seen == []


COMPILED = """
import json, sys, torch, lit_llm
from tests.running import SGD, fit
from lightning.pytorch.callbacks import LambdaCallback

graphs = []
counts = torch._dynamo.utils.counters["stats"]
note = LambdaCallback(on_train_batch_end=lambda *_: graphs.append(counts["unique_graphs"]))
data = lit_llm.SFTData("chats.jsonl", global_batch_size=2, shuffle=False)
curves = fit(lit_llm.SFTModule(sys.argv[1], compile=True, **SGD), data, callbacks=[note])
print(json.dumps([graphs, curves["train/loss"]]))
"""


@pytest.mark.slow
def test_compiling_gives_a_plain_loop_s_losses_with_no_new_graph_after_the_first_step(llama, rows):
    environment = os.environ | {"PYTHONPATH": str(CONFIGS.parent), "TORCH_COMPILE_DISABLE": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILED, llama], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    graphs, losses = json.loads(done.stdout.splitlines()[-1])
    assert graphs == [graphs[0]] * 5 and graphs[0] > 0
    assert losses == pytest.approx(plain.train(AutoModelForCausalLM.from_pretrained(llama), rows, 2)[0], abs=2e-5)


def test_quantised_weights_are_not_compiled(llama, rows):
    with pytest.raises(UserError, match="compile needs unquantised weights"):
        fit(SFTModule(llama, tuning=LoRA(quantize="int4"), compile=True), in_order())
