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


class OwnRate(SFTModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr / 2)


class OwnRateAndScheduler(OwnRate):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Counting(torch.optim.Optimizer):
    """Keeps a count in its groups, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "k": 0})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            group["k"] += 1
            for weight in group["params"]:
                weight.data -= group["lr"] / group["k"] * weight.grad


def saving():
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1, auto_insert_metric_name=False)
    return {"callbacks": [saver], "enable_checkpointing": True}


def data():
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False)


def test_its_rate_is_kept(llama, rows):
    losses, _ = plain.train(tiny.model(), rows, 4)

    assert fit(OwnOptimizer(llama), data())["train/loss"] == pytest.approx(losses, abs=2e-5)


def test_its_scheduler_is_kept_also_through_a_resume(llama, rows):
    whole = fit(OwnScheduler(llama), data(), **saving())
    rest = fit(OwnScheduler(llama), data(), ckpt_path="saved/1.ckpt")

    assert whole["train/lr"] == pytest.approx([0.1, 0.05, 0.025])
    assert rest["train/lr"] == pytest.approx([0.05, 0.025])


def test_a_rate_that_it_sets_on_our_optimizer_is_the_schedule_s_peak(llama, rows):
    curves = fit(OwnPeak(llama, schedule={"name": "constant", "warmup_steps": 2}), data())

    assert curves["train/lr"] == pytest.approx([0.25, 0.5, 0.5])


def test_one_that_lacks_the_weights_of_later_turns_is_refused(llama, rows):
    with pytest.raises(UserError, match="would train in a later turn"):
        fit(OwnOptimizer(llama, tuning=Rotation(max_active_params=13000)), data())


@pytest.mark.parametrize(
    ("kind", "rate", "outcome"),
    [(OwnRate, 0.2, "the new one applies"), (OwnRateAndScheduler, 0.1, "the old one stays")],
)
def test_a_change_to_its_rate_is_named_with_what_becomes_of_it(kind, rate, outcome, llama, rows, capsys):
    fit(kind(llama, optimizer={"lr": 0.2}), data(), max_steps=1, **saving())

    rest = fit(kind(llama, optimizer={"lr": 0.4}), data(), max_steps=2, ckpt_path="saved/1.ckpt")

    assert rest["train/lr"] == pytest.approx([rate])
    assert f"was 0.1 and is 0.2; {outcome}" in capsys.readouterr().err


def test_one_over_other_groups_than_the_checkpoint_s_is_refused(llama, rows):
    fit(SFTModule(llama), data(), max_steps=1, **saving())

    with pytest.raises(UserError, match="other groups of weights"):
        fit(OwnOptimizer(llama), data(), ckpt_path="saved/1.ckpt")


def test_what_an_optimizer_counts_in_its_groups_is_resumed(llama, rows):
    whole, resumed = (SFTModule(llama, optimizer={"name": f"{__name__}.Counting", "lr": 0.1}) for _ in range(2))

    fit(whole, data(), **saving())
    fit(resumed, data(), ckpt_path="saved/1.ckpt")

    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
