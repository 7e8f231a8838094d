import json
import multiprocessing
import resource
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from lit_llm import SFTData, SFTModule, UserError
from lit_llm.batch import Example, Step, Tokens
from lit_llm.data.loader import FlatStep
from lit_llm.data.packing import Packer
from tests import plain, tiny
from tests.ranks import finish, start
from tests.running import SGD, assert_same_run, fit


@pytest.mark.slow
def test_workers_serve_the_steps_of_every_epoch_in_order(llama, rows):
    module, expected = SFTModule(llama, **SGD), AutoModelForCausalLM.from_pretrained(llama)
    loader = {"workers": 2, "prefetch": 1, "pin_memory": False}
    data = SFTData("chats.jsonl", val_sources="chats.jsonl", global_batch_size=2, shuffle=False, loader=loader)

    curves = fit(module, data, max_epochs=2)

    assert_same_run(curves, module.model, plain.train(expected, rows * 2, 2), expected)
    assert curves["val/loss"][-1] == pytest.approx(plain.sft_loss(expected, rows).item(), abs=1e-5)


class CountMicroBatches(L.Callback):
    def on_train_batch_start(self, trainer, pl_module, step, index):
        self.count = len(step.micro_batches)


def fit_with_few_open_files(model):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    multiprocessing.set_start_method("fork", force=True)  # as in a process that a shell started
    data = SFTData("many.jsonl", global_batch_size=300, micro_batch_tokens=1, loader={"workers": 1})
    counter = CountMicroBatches()
    curves = fit(SFTModule(model, **SGD), data, callbacks=[counter])
    Path("result.json").write_text(json.dumps({"micro_batches": counter.count, "losses": curves["train/loss"]}))


@pytest.mark.slow
def test_a_worker_serves_300_micro_batches_in_a_step_with_1024_open_files(llama):
    rows = tiny.chats(300)
    tiny.write("many.jsonl", rows)

    assert finish([start(partial(fit_with_few_open_files, llama))]) == [0], Path("process.log").read_text()

    with torch.no_grad():
        loss = plain.sft_loss(AutoModelForCausalLM.from_pretrained(llama), rows).item()
    result = json.loads(Path("result.json").read_text())
    assert result == {"micro_batches": 300, "losses": [pytest.approx(loss, abs=1e-5)]}


def step_with_frames():
    """Two micro-batches. One has an odd number of 2-byte values among its frames, and the other has no frames."""
    scored = np.array([False, False, True, True])
    frames = torch.tensor([[0.5, 1.5, 2.5]])
    with_frames = Example((Tokens(np.array([-1, 5, 6, 7], np.int32), scored),), 7, frames)
    without = Example((Tokens(np.array([1, 2, 3, 4], np.int32), scored),), 9)
    batches = [Packer(feature_width=3).pack([example]) for example in (with_frames, without)]
    batches[0].frames = batches[0].frames.bfloat16()
    return Step(batches, examples=2, tokens=8, target_tokens=4, source="chats")


def test_a_flat_step_gives_back_every_field_as_a_view_of_one_buffer():
    step = step_with_frames()

    flat = FlatStep.of(step)

    restored = flat.step()
    assert vars(restored) | {"micro_batches": None} == vars(step) | {"micro_batches": None}
    for found, expected in zip(restored.micro_batches, step.micro_batches, strict=True):
        for name, value in vars(expected).items():
            if torch.is_tensor(value):
                torch.testing.assert_close(getattr(found, name), value, rtol=0, atol=0)
                assert getattr(found, name).untyped_storage().data_ptr() == flat.buffer.data_ptr()
            else:
                assert getattr(found, name) == value


class RecordMoves(TorchFunctionMode):
    """Records the options of each `Tensor.to`, and moves nothing."""

    def __init__(self):
        super().__init__()
        self.options = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.to:
            return function(*args, **kwargs or {})
        self.options.append(kwargs)
        return args[0]


@pytest.mark.parametrize(("device", "non_blocking"), [("cuda", True), ("mps", False)])
def test_lightning_moves_a_step_without_blocking_only_to_cuda(device, non_blocking):
    step = step_with_frames()

    with RecordMoves() as moves:
        move_data_to_device(step, torch.device(device))

    assert moves.options == [{"non_blocking": non_blocking}] * len(step.tensors())


@pytest.mark.gpu
def test_a_pinned_step_reaches_the_gpu_without_waiting_for_it():
    step = step_with_frames()
    pinned = FlatStep.of(step).pin_memory().step()

    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = move_data_to_device(pinned, torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert all(tensor.is_pinned() for tensor in pinned.tensors() if tensor.numel())
    torch.testing.assert_close([tensor.cpu() for tensor in moved.tensors()], step.tensors(), rtol=0, atol=0)


def test_steps_by_tokens_take_the_rows_that_fit_before_sharing(llama, rows):
    model, steps = AutoModelForCausalLM.from_pretrained(llama), [[]]
    for row in rows:
        if sum(len(plain.encode(one["messages"])[0]) for one in [*steps[-1], row]) > 300:
            steps.append([])
        steps[-1].append(row)

    curves = fit(SFTModule(llama, optimizer={"lr": 0}), SFTData("chats.jsonl", global_batch_tokens=300, shuffle=False))

    assert curves["train/loss"] == pytest.approx([plain.sft_loss(model, step).item() for step in steps], abs=1e-5)


def test_a_row_that_truncation_leaves_nothing_to_score_is_counted_and_spoils_no_step(llama, rows):
    late = {"messages": [{"role": "user", "content": "why " * 100}, {"role": "assistant", "content": "not"}]}
    data = SFTData(tiny.write("late.jsonl", [late, *rows[:2]]), max_length=300, global_batch_size=1, shuffle=False)
    module, expected = SFTModule(llama, **SGD), AutoModelForCausalLM.from_pretrained(llama)

    curves = fit(module, data)

    assert_same_run(curves, module.model, plain.train(expected, rows[:2], 1), expected)
    assert data.prepared.row_counts.dropped == {"nothing to score within max_length": 1}


@pytest.mark.parametrize("loader", [{"workers": -1}, {"prefetch": 2}, {"workers": 1, "prefetch": 0}, {"threads": 1}])
def test_loader_settings_that_cannot_apply_are_refused(loader):
    with pytest.raises(UserError, match=f"loader.*{[*loader][-1]}"):
        SFTData("chats.jsonl", loader=loader)
