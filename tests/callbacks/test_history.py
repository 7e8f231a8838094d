import io

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_llm import SFTData, SFTModule
from lit_llm.callbacks.history import History
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.checkpoint.history import MOST_POINTS, Curve
from tests import plain, tiny
from tests.running import fit, trainer


def run(llama, history, *others, **settings):
    data = SFTData("chats.jsonl", val_sources="chats.jsonl", global_batch_size=4)
    return fit(SFTModule(llama), data, callbacks=[history, *others], **{"max_epochs": 2} | settings)


def points(state, tag):
    return dict(zip(state["curves"][tag]["steps"], state["curves"][tag]["means"], strict=True))


def test_it_has_what_was_logged_and_the_rows_as_they_were_trained(llama, rows):
    logged = run(llama, history := History(), num_sanity_val_steps=1).points

    state = history.state_dict()
    for tag in ("train/loss", "train/lr", "val/loss"):
        assert points(state, tag) == logged[tag]
        assert state["last"][tag] == (6, logged[tag][6])
    assert [(part["split"], part["rows"]) for part in state["data"]] == [("train", 10), ("validation", 10)]
    assert state["rows"][0] == plain.encode(rows[0]["messages"])[0].tolist()
    assert (state["step"], state["hub_datasets"]) == (6, [])


@pytest.mark.slow
def test_a_whole_validation_before_the_first_step_is_step_0_and_a_later_scoring_is_left_out(llama, rows):
    stock, module = trainer(callbacks=[history := History()], num_sanity_val_steps=-1), SFTModule(llama)
    stock.fit(module, datamodule=SFTData("chats.jsonl", val_sources="chats.jsonl"))
    stock.validate(module, datamodule=SFTData(val_sources=tiny.write("other.jsonl", rows[:2])), verbose=False)

    curve = history.state_dict()["curves"]["val/loss"]
    assert curve["steps"] == [0, 1]
    assert curve["means"][0] == pytest.approx(plain.sft_loss(tiny.model(), rows).item(), abs=1e-5)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_history_of_the_unbroken_one(llama, rows):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=4)
    run(llama, history := History(), saver, enable_checkpointing=True)
    unbroken = history.state_dict()

    assert Checkpoint.read("saved/step=4.ckpt").history.step == 4
    run(llama, resumed := History(), ckpt_path="saved/step=4.ckpt")
    assert resumed.state_dict() == unbroken

    run(llama, history, max_epochs=1)  # a new run starts a new history
    assert history.state_dict()["curves"]["train/loss"]["steps"] == [1, 2, 3]


@pytest.mark.slow
def test_a_million_steps_are_a_few_kilobytes_of_exact_means():
    curve = Curve()
    for step in range(1, 1_000_001):
        curve.add(step, float(step))

    assert MOST_POINTS / 2 < len(curve.steps) <= MOST_POINTS
    assert curve.steps[-1] == 1_000_000
    middles = [(before + 1 + step) / 2 for before, step in zip([0, *curve.steps], curve.steps, strict=False)]
    assert curve.means == pytest.approx(middles, rel=1e-12)
    torch.save(vars(curve), saved := io.BytesIO())
    assert len(saved.getvalue()) < 10_000


def test_a_long_row_keeps_its_start_and_its_answer(llama):
    messages = [{"role": "user", "content": "why " * 100}, {"role": "assistant", "content": "so"}]
    data = SFTData(tiny.write("long.jsonl", [{"messages": messages}]))

    fit(SFTModule(llama), data, callbacks=[history := History()])

    ids = plain.encode(messages)[0].tolist()
    assert history.state_dict()["rows"] == [ids[:32] + ids[-128:]]
