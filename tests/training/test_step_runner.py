import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from transformers import AutoModelForCausalLM

from lit_llm import LoRA, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, board, fit, trainer


def in_order(**settings):
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False, **settings)


def test_without_validation_rows_a_stock_trainer_does_not_warn_and_keeps_its_settings(llama, rows, recwarn):
    stock = trainer(num_sanity_val_steps=2, accumulate_grad_batches=2, limit_val_batches=3)

    stock.fit(SFTModule(llama), datamodule=in_order())

    assert [str(one.message) for one in recwarn if "across ranks is zero" in str(one.message)] == []
    assert (stock.accumulate_grad_batches, stock.limit_val_batches) == (2, 3)


def test_a_trainer_keeps_its_settings_through_a_fit_that_fails(llama, rows):
    failing = LambdaCallback(on_train_start=lambda *_: 1 / 0)
    stock = trainer(callbacks=[failing], accumulate_grad_batches=2, limit_val_batches=3)

    with pytest.raises(ZeroDivisionError):
        stock.fit(SFTModule(llama), datamodule=in_order())

    assert (stock.accumulate_grad_batches, stock.limit_val_batches) == (2, 3)


def test_the_logged_rate_is_the_one_that_the_step_used(llama, rows):
    schedule = {"name": "linear", "warmup_steps": 2, "min_lr": 0.02}
    module = SFTModule(llama, optimizer={"name": "sgd", "lr": 0.1}, schedule=schedule)
    expected, rates = AutoModelForCausalLM.from_pretrained(llama), [0.05, 0.1, 0.08, 0.06, 0.04, 0.02]
    for rate, start in zip(rates, [0, 4, 8] * 2, strict=True):
        plain.train(expected, rows[start : start + 4], 4, torch.optim.SGD(expected.parameters(), lr=rate))

    curves = fit(module, in_order(), max_epochs=2, accumulate_grad_batches=2)

    assert curves["train/lr"] == pytest.approx(rates)
    torch.testing.assert_close(module.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


def test_intervals_count_optimizer_steps(llama, rows):
    data = in_order(val_sources="chats.jsonl", micro_batch_tokens=1)
    intervals = {"val_check_interval": 2, "check_val_every_n_epoch": None, "log_every_n_steps": 3}

    curves = fit(SFTModule(llama), data, max_epochs=2, accumulate_grad_batches=2, **intervals)

    assert list(curves.points["val/loss"]) == [2, 4, 6]
    assert list(curves.points["train/loss"]) == list(curves.points["perf/tokens_per_second"]) == [3, 6]


def test_limit_train_batches_shortens_each_epoch_and_the_schedule(llama, rows):
    module = SFTModule(llama, optimizer={"lr": 1e-9}, schedule={"name": "linear"})

    curves = fit(module, in_order(), max_epochs=2, limit_train_batches=2)

    assert curves["train/lr"] == pytest.approx([1e-9, 0.75e-9, 0.5e-9, 0.25e-9], rel=1e-5, abs=0)
    assert curves["train/loss"][:2] == pytest.approx(curves["train/loss"][2:])


def test_a_loss_that_is_not_finite_stops_the_run_before_the_step_is_applied(llama, rows):
    module = SFTModule(llama, optimizer={"name": "sgd", "lr": 1e37})

    with pytest.raises(UserError, match=r"is nan at step 2, which was not applied"):
        fit(module, in_order(), gradient_clip_val=None)

    assert all(weight.isfinite().all() for weight in module.parameters())


@pytest.mark.parametrize("clip", [None, 1.0])
def test_fused_adamw_skips_such_a_step_by_itself(clip, llama, rows):
    module, before = SFTModule(llama), {}

    def spoil(trainer, *_):
        if trainer.global_step == 1:
            before.update({name: weight.clone() for name, weight in module.state_dict().items()})
            module.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)

    with pytest.raises(UserError, match=r"gradient norm is (inf|nan) at step 2, which was not applied"):
        fit(module, in_order(), gradient_clip_val=clip, callbacks=[LambdaCallback(on_train_batch_start=spoil)])

    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_clipping_by_value_bounds_each_update(llama, rows):
    module, before = SFTModule(llama, **SGD), AutoModelForCausalLM.from_pretrained(llama).state_dict()

    fit(module, in_order(), max_steps=1, gradient_clip_val=0.01, gradient_clip_algorithm="value")

    moved = max((weight - before[name]).abs().max().item() for name, weight in module.model.state_dict().items())
    assert moved == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_keeps_fp32_masters_and_clips_unscaled_gradients(precision, llama, rows):
    module = SFTModule(llama, **SGD)
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None

    curves = fit(module, in_order(), plugins=MixedPrecision(precision, "cpu", scaler))

    losses, norms = plain.train(AutoModelForCausalLM.from_pretrained(llama), rows, 4)
    assert curves["train/loss"] == pytest.approx(losses, rel=0.01)
    assert curves["train/grad_norm"] == pytest.approx(norms, rel=0.05)
    assert module.supports_trees
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}


def test_under_bf16_a_frozen_base_is_bf16_and_its_adapters_fp32(llama, rows):
    module = SFTModule(llama, tuning=LoRA(modules_to_save=["norm"]))

    fit(module, in_order(), precision="bf16-mixed")

    assert module.supports_trees
    kinds = {(weight.requires_grad, weight.dtype) for weight in module.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


def test_pure_bf16_warns_and_leaves_rotary_frequencies_exact(llama, rows, capsys):
    module = SFTModule(llama)

    fit(module, in_order(), precision="bf16-true")

    assert "rounds small updates away" in capsys.readouterr().err
    assert module.model.dtype == torch.bfloat16
    assert module.model.model.rotary_emb.inv_freq.equal(tiny.model().model.rotary_emb.inv_freq)


@pytest.mark.slow
def test_ranks_that_are_forked_hand_the_trained_model_back_for_an_export(llama, rows):
    module = SFTModule(llama, **SGD)
    fit(module, SFTData("chats.jsonl", global_batch_size=4, shuffle=False), devices=2, strategy="ddp_fork")

    module.export("exported")

    plain.train(expected := AutoModelForCausalLM.from_pretrained(llama), rows, 4)
    exported = AutoModelForCausalLM.from_pretrained("exported")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_three_ranks_give_one_process_s_run_even_when_a_rank_has_nothing_to_do(llama, rows):
    arguments = f"""
        fit --model.pretrained {llama} --model.optimizer.name sgd --model.optimizer.lr 0.1
        --model.optimizer.momentum 0.9 --model.schedule.name constant
        --data.sources chats.jsonl --data.val_sources chats.jsonl --data.global_batch_size 4 --data.shuffle false
        --trainer.accelerator cpu --trainer.devices 3 --trainer.accumulate_grad_batches 2 --trainer.default_root_dir run
    """
    subprocess.run([sys.executable, "-m", "lit_llm", *arguments.split()], check=True, timeout=600)

    expected, curves = AutoModelForCausalLM.from_pretrained(llama), board("run")
    losses, norms = plain.train(expected, rows, 4)
    assert list(curves["train/loss"].values()) == pytest.approx(losses, abs=2e-5)
    assert list(curves["train/grad_norm"].values()) == pytest.approx(norms, rel=1e-4)
    assert curves["val/loss"] == pytest.approx({3: plain.sft_loss(expected, rows).item()}, abs=2e-5)
    exported = AutoModelForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
