"""A subclass's own `configure_optimizers`."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_llm import Rotation, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import fit


class OwnOptimizer(SFTModule):
    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], lr=0.1, momentum=0.9)


class OwnScheduler(OwnOptimizer):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


class OwnPeak(SFTModule):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.param_groups[0]["lr"] = 0.5
        return optimizer


def data():
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False)


def test_its_rate_is_kept(llama, rows):
    losses, _ = plain.train(tiny.model(), rows, 4)

    assert fit(OwnOptimizer(llama), data())["train/loss"] == pytest.approx(losses, abs=2e-5)


def test_its_scheduler_is_kept_also_through_a_resume(llama, rows):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1, auto_insert_metric_name=False)

    whole = fit(OwnScheduler(llama), data(), callbacks=[saver], enable_checkpointing=True)
    rest = fit(OwnScheduler(llama), data(), ckpt_path="saved/1.ckpt")

    assert whole["train/lr"] == pytest.approx([0.1, 0.05, 0.025])
    assert rest["train/lr"] == pytest.approx([0.05, 0.025])


def test_a_rate_that_it_sets_on_our_optimizer_is_the_schedule_s_peak(llama, rows):
    curves = fit(OwnPeak(llama, schedule={"name": "constant", "warmup_steps": 2}), data())

    assert curves["train/lr"] == pytest.approx([0.25, 0.5, 0.5])


def test_one_that_lacks_the_weights_of_later_turns_is_refused(llama, rows):
    with pytest.raises(UserError, match="would train in a later turn"):
        fit(OwnOptimizer(llama, tuning=Rotation(max_active_params=13000)), data())
