import copy
import gc
import math
import random
import re
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lit_llm import DPOModule, PreferenceData, Rotation, RotationModule, SFTData, SFTModule, UserError
from lit_llm.model.quantized_tensor import QuantizedTensor
from lit_llm.tuning.rotation_schedule import RotationSchedule, pace_for
from tests import plain, tiny
from tests.running import SGD, assert_same_run, board, command, fit

BUDGET = 9000  # of the tiny Llama's 24,000 weights, its tied embeddings have 8,448
CONSTANT = {"schedule": {"name": "constant"}}


def in_order(size=4):
    return SFTData("chats.jsonl", global_batch_size=size, shuffle=False)


class Watch(L.Callback):
    """At each step: the names with a gradient, and the numbers in the optimizer's state."""

    def __init__(self):
        self.trained = []
        self.state = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.trained.append({name for name, one in module.model.named_parameters() if one.grad is not None})

    def on_train_batch_end(self, trainer, *_):
        self.state.append(sum(weight.numel() for weight in trainer.optimizers[0].state))


@pytest.mark.parametrize("seed", range(40))
def test_the_schedule_keeps_the_budget_and_visits_every_group_once_a_cycle(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 30) for _ in range(draw.randint(2, 20))]
    budget = draw.randint(max(sizes), sum(sizes) - 1)
    churn = draw.choice([0.01, 0.3, 0.5, 1.0])
    schedule = RotationSchedule(sizes, budget, churn, seed, spread=seed % 2)
    active = [schedule.active(period) for period in range(3 * len(sizes))]

    assert all(0 < sum(sizes[group] for group in groups) <= budget for groups in active)
    cycle = schedule.periods_per_cycle
    assert len(set().union(*active[:cycle])) == len(sizes) > len(set().union(*active[: cycle - 1]))
    for start in range(2 * len(sizes)):
        assert len(set().union(*active[start : start + len(sizes)])) == len(sizes)


def test_the_seed_decides_the_order_and_churn_how_much_stays():
    assert len({frozenset(RotationSchedule([1] * 50, 10, 1.0, seed).active(0)) for seed in range(5)}) > 2
    for churn, staying in ((0, 10), (0.25, 7), (0.5, 5), (1, 0)):
        schedule = RotationSchedule([1] * 50, 10, churn, 0)
        assert len(schedule.active(3) & schedule.active(4)) == staying


def test_a_spread_window_has_groups_from_each_third_of_the_depth():
    schedule = RotationSchedule([1] * 60, 8, 0.25, seed=0, spread=True)

    assert all({group // 20 for group in schedule.active(period)} == {0, 1, 2} for period in range(60))


def test_the_default_pace_trains_every_group_in_any_run_that_can():
    draw = random.Random(0)
    for seed in range(100):
        sizes = [draw.randint(1, 30) for _ in range(draw.randint(2, 40))]
        schedule_for = partial(RotationSchedule, sizes, draw.randint(max(sizes), sum(sizes)), seed=seed, spread=True)
        steps = schedule_for(1.0).periods_per_cycle + draw.choice([0, 1, 5, 40, 3000])

        pace = pace_for(steps, schedule_for, churn=None)

        schedule = schedule_for(pace.churn)
        assert len(set().union(*map(schedule.active, range(math.ceil(steps / pace.turn))))) == len(sizes)
        assert pace.turn <= 50 * pace.churn


def test_a_config_that_sets_every_n_steps_keeps_the_released_defaults():
    model = tiny.model(num_hidden_layers=40)
    total = model.num_parameters()

    released = RotationModule(model, tokenizer=tiny.tokenizer(), tuning=Rotation(every_n_steps=7))
    present = RotationModule(model, tokenizer=tiny.tokenizer())

    assert (released.lr, released.tuning.churn, released.settings.counts.active) == (1e-4, 1, total // 10)
    assert present.settings.counts.active == total // 4
    assert Rotation(quantize_inactive=True).active_set(model, seed=0).most_active() == total // 8
    assert "embeddings" in [group.name for group in released.settings.active_set.groups]


@pytest.mark.parametrize(
    ("width", "share", "rate"), [(4096, 0.1, 2e-4), (4096, 2, 2e-5), (960, 0.25, 1.6e-4), (64, 1 / 3, 2e-4)]
)
def test_the_default_rate_rises_as_the_active_share_and_the_width_fall(width, share, rate):
    with torch.device("meta"):
        model = tiny.model(hidden_size=width, num_hidden_layers=12)
    tuning = Rotation(int(share * model.num_parameters()))

    assert RotationModule(model, tokenizer=tiny.tokenizer(), tuning=tuning).lr == rate


@pytest.mark.parametrize("tuning", [Rotation("1B"), Rotation(churn=0)], ids=["all active", "no churn"])
def test_weights_that_train_at_every_step_get_full_s_rate(tuning, llama):
    assert RotationModule(llama, tuning=tuning).lr == 2e-5


@pytest.mark.slow
def test_a_run_that_is_extended_keeps_its_turns_and_says_so(check, llama, rows, capsys):
    line = f"""--model RotationModule --model.pretrained {llama} --model.tuning.max_active_params {BUDGET}
        --data.sources chats.jsonl --data.global_batch_size 1 --trainer.accelerator cpu --export.model false
        --trainer.default_root_dir run --ckpt_path last"""
    assert command(f"fit {line} --trainer.max_steps 40") == 0
    first = board("run")["rotation/active_params"]
    said = " ".join(capsys.readouterr().out.split())
    turn, cycle = map(int, re.search(r"Turns (\d+) steps a turn.*? takes (\d+) steps", said).groups())
    assert board("run")["rotation/coverage"][cycle - turn] < board("run")["rotation/coverage"][cycle] == 1
    assert all(first[step] == first[step - 1] for step in range(2, 41) if (step - 1) % turn)

    assert check(f"{line} --trainer.max_steps 80")["cycles"] == pytest.approx(80 / cycle)
    assert command(f"fit {line} --trainer.max_steps 41") == 0
    assert "A fresh start" not in "".join(capsys.readouterr())
    assert command(f"fit {line} --trainer.max_steps 80") == 0

    said = " ".join("".join(capsys.readouterr()).split())
    assert re.search(f"began with: {turn} steps a turn, with churn 0.25. A fresh start would choose [^{turn}]", said)
    whole_run = fit(RotationModule(llama, tuning=Rotation(BUDGET)), in_order(1), max_epochs=4)
    assert list(first.values()) == whole_run["rotation/active_params"]
    later = board("run")["rotation/active_params"]
    exchanges = [step for step in range(42, 81) if later[step] != later[step - 1]]
    assert math.gcd(*(step - 1 for step in exchanges)) == turn


@pytest.mark.parametrize("way", ["command", "stock", "built", "forked"])
@pytest.mark.slow
def test_a_run_that_began_with_the_released_default_goes_on_with_it(way, llama, rows, capsys):
    """0.1.0 stored `every_n_steps: 50` for a config that left it out."""

    def module(tuning):
        pretrained = AutoModelForCausalLM.from_pretrained(llama) if way == "built" else llama
        return RotationModule(pretrained, tokenizer=str(llama), tuning=tuning)

    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, auto_insert_metric_name=False, every_n_train_steps=48)
    length = {"max_steps": 53, "max_epochs": -1}
    unbroken = module(Rotation(every_n_steps=50))
    released = fit(unbroken, in_order(1), callbacks=[saver], enable_checkpointing=True, **length)
    stored = torch.load("saved/48.ckpt")
    del stored["lit_llm"]["active_set"], stored["lit_llm"]["policy"]["origin"]["as_in_0_1"]
    torch.save(stored, "released.ckpt")

    if way == "forked":
        parent = module(Rotation())
        fit(parent, in_order(1), ckpt_path="released.ckpt", devices=2, strategy="ddp_fork", **length)
        torch.testing.assert_close(parent.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=1e-6)
        return
    if way == "command":
        line = f"""--model RotationModule --model.pretrained {llama} --data.sources chats.jsonl --data.shuffle false
            --data.global_batch_size 1 --trainer.max_steps 53 --trainer.accelerator cpu
            --trainer.default_root_dir run"""
        capsys.readouterr()
        assert command(f"check {line} --ckpt_path released.ckpt") == 0
        assert "up to 8,448 at a time" in " ".join(capsys.readouterr().out.split())  # the embeddings, whole
        assert command(f"fit {line} --ckpt_path released.ckpt") == 0
        assert "every_n_steps: 50" in Path("run/config.yaml").read_text()
        resumed = {tag: list(points.values()) for tag, points in board("run").items()}
        assert command(f"fit {line} --ckpt_path last --trainer.max_steps 54") == 0
    else:
        resumed = fit(module(Rotation()), in_order(1), ckpt_path="released.ckpt", **length)

    for tag in ("train/loss", "train/lr", "train/grad_norm", "rotation/active_params"):
        assert resumed[tag] == pytest.approx(released[tag][48:], rel=1e-6)


@pytest.mark.parametrize("quantize", [False, True])
def test_with_a_budget_that_holds_everything_the_run_is_a_full_one(quantize, llama, rows):
    module = RotationModule(
        llama, tuning=Rotation("1M", every_n_steps=1 if quantize else None, quantize_inactive=quantize), **SGD
    )
    expected = AutoModelForCausalLM.from_pretrained(llama)

    assert_same_run(fit(module, in_order()), module.model, plain.train(expected, rows, 4), expected)


@pytest.mark.parametrize("churn", [0.3, 1.0])
def test_a_group_that_stays_keeps_its_moments_and_a_new_one_starts_afresh(churn, llama, rows):
    options = {"lr": 1e-2, "eps": 1e-3}  # Adam multiplies a small gradient's rounding error by lr / eps
    module = RotationModule(llama, tuning=Rotation(13_000, 1, churn), optimizer=options, **CONSTANT)
    watch = Watch()

    curves = fit(module, in_order(1), callbacks=[watch], gradient_clip_val=None)

    expected = AutoModelForCausalLM.from_pretrained(llama)
    optimizers = {}
    weights = dict(expected.named_parameters())
    for row, names, loss in zip(rows, watch.trained, curves["train/loss"], strict=True):
        optimizers = {name: optimizers.get(name) or torch.optim.Adam([weights[name]], **options) for name in names}
        expected.zero_grad()
        own = plain.sft_loss(expected, [row])
        own.backward()
        assert own.item() == pytest.approx(loss, abs=2e-5)
        for optimizer in optimizers.values():
            optimizer.step()
    torch.testing.assert_close(module.model.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)
    assert churn == 1 or any(one & other for one, other in zip(watch.trained, watch.trained[1:], strict=False))


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "qwen3_moe", "bamba"])
def test_a_cycle_changes_every_tensor_within_the_budget(family, quantize, rows):
    folder = tiny.saved("model", family)
    watch = Watch()
    budget = {"gpt2": 25_000, "bamba": 10_000}.get(family, BUDGET)
    tuning = Rotation(budget, every_n_steps=1, quantize_inactive=quantize)
    module = RotationModule(folder, tuning=tuning, optimizer={"lr": 0.01}, gradient_checkpointing=True, **CONSTANT)

    curves = fit(module, in_order(1), callbacks=[watch], max_steps=6)
    module.export("out")

    before, after = (AutoModelForCausalLM.from_pretrained(one).state_dict() for one in (folder, "out"))
    assert [name for name in before if before[name].equal(after[name])] == []
    assert curves["rotation/coverage"][0] < curves["rotation/coverage"][-1] == 1
    assert curves["rotation/active_params"] == watch.state
    assert max(watch.state) <= budget


@pytest.mark.parametrize("folder", [None, "masters"])
def test_rounding_never_reaches_a_master(folder, llama, rows):
    tuning = Rotation(BUDGET, every_n_steps=1, quantize_inactive=True, masters_folder=folder)
    module = RotationModule(llama, tuning=tuning, optimizer={"lr": 0})

    curves = fit(module, SFTData("chats.jsonl"), max_epochs=8)
    module.trainer.save_checkpoint("last.ckpt")
    module.export("out")

    original = AutoModelForCausalLM.from_pretrained(llama).state_dict()
    saved = {name.removeprefix("model."): one for name, one in torch.load("last.ckpt")["state_dict"].items()}
    for found in (saved, AutoModelForCausalLM.from_pretrained("out").state_dict()):
        torch.testing.assert_close(found, original, rtol=0, atol=0)
    assert all(isinstance(one, QuantizedTensor) != one.requires_grad for one in module.parameters() if one.ndim > 1)
    exact = plain.sft_loss(AutoModelForCausalLM.from_pretrained(llama), rows).item()
    assert all(1e-7 < abs(loss - exact) < 0.01 for loss in curves["train/loss"])


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.slow
def test_memory_is_flat_over_twenty_exchanges(quantize, llama, rows):
    held = []

    class Count(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step in (1, 2, 3, 21, 22, 23):
                gc.collect()
                tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
                held.append(sum({one.data_ptr(): one.nbytes for one in tensors if not one.is_meta}.values()))

    tuning = Rotation(BUDGET, every_n_steps=1, quantize_inactive=quantize)
    fit(RotationModule(llama, tuning=tuning), SFTData("chats.jsonl"), max_epochs=23, callbacks=[Count()])

    assert max(held[3:]) <= max(held[:3]) + 4 * BUDGET


def test_the_backward_pass_stops_below_the_lowest_active_layer(rows):
    model = tiny.model(tie_word_embeddings=False, num_hidden_layers=4)
    watch = Watch()
    reached = []
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_hook(
            lambda layer, _, out, n=number: reached.append(n) if layer.training and out.requires_grad else None
        )
    module = RotationModule(model, tokenizer=tiny.tokenizer(), tuning=Rotation(BUDGET, 1), gradient_checkpointing=True)

    fit(module, in_order(1), callbacks=[watch], max_steps=6)

    lowest = [
        min(0 if "embed" in name else int(name.split(".")[2]) if "layers" in name else 4 for name in names)
        for names in watch.trained
    ]
    assert reached == [number for start in lowest for number in range(start, 4)]
    assert max(lowest) == 4


def test_without_train_non_linear_only_the_layers_matrices_move(llama, rows):
    module = RotationModule(llama, tuning=Rotation(5000, 1, train_non_linear=False), optimizer={"lr": 0.01})

    fit(module, in_order(1))

    before = AutoModelForCausalLM.from_pretrained(llama).state_dict()
    assert all(before[name].equal(one) != ("_proj" in name) for name, one in module.model.state_dict().items())


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
@pytest.mark.slow
def test_resuming_at_or_between_exchanges_is_exact(optimizer, quantize, llama, pairs):
    def run(**settings):
        tuning = Rotation(13_000, 2, churn=0.3, quantize_inactive=quantize)
        module = DPOModule(llama, tuning=tuning, optimizer={"name": optimizer, "lr": 0.01})
        losses = fit(module, PreferenceData("pairs.jsonl", global_batch_size=2), max_epochs=2, **settings)["train/loss"]
        return losses, copy.deepcopy(module.whole_policy().model.state_dict())

    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, auto_insert_metric_name=False, every_n_train_steps=1)
    losses, weights = run(callbacks=[saver], enable_checkpointing=True)

    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    for step in (3, 4):
        rest, resumed = run(ckpt_path=f"saved/{step}.ckpt")
        assert rest == losses[step:]
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def test_a_run_that_is_too_short_for_a_cycle_is_warned_of(llama, rows, capsys):
    fit(SFTModule(llama, tuning=Rotation(BUDGET, 2)), in_order())
    assert "in this run's 3 steps only" in capsys.readouterr().err
    fit(SFTModule(llama, tuning=Rotation(BUDGET)), in_order(5))
    assert "in this run's 2 steps only" in capsys.readouterr().err
    fit(SFTModule(llama, tuning=Rotation(BUDGET, 1)), in_order(2))
    assert "cycle" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "steps", "remedy"),
    [
        ({"every_n_steps": 50}, 30, "lower Rotation's every_n_steps to 3"),
        ({"churn": 1}, 5, "raise Rotation's max_active_params"),
        ({"churn": 0.25}, 5, "raise Rotation's churn or max_active_params"),
        ({}, 30, "start anew, which chooses shorter turns"),
    ],
)
def test_the_warning_names_a_remedy(settings, steps, remedy):
    """Ten groups, of which one is active at a time."""
    tuning = Rotation(4608, train_non_linear=False, **settings)
    active = tuning.active_set(tiny.model(num_hidden_layers=5), seed=0)
    active.plan(1000)

    assert active.caution(steps).endswith(f"train longer or {remedy}")


@pytest.mark.slow
def test_a_forecast_says_that_it_leaves_out_the_exchanges_of_quantised_weights(check, llama, rows):
    line = f"--model RotationModule --model.pretrained {llama} --data.sources chats.jsonl --gpu h100"

    assert "exchange" in check(f"{line} --model.tuning.quantize_inactive true")["note"]
    assert "exchange" not in check(line)["note"]


def test_every_n_steps_may_be_assigned_later_as_in_the_first_release():
    tuning = Rotation(BUDGET)
    tuning.every_n_steps = 7

    assert tuning.active_set(tiny.model(), seed=0).summary(100).startswith("7 steps a turn, with churn 1;")


def test_a_budget_below_the_largest_group_names_the_least_that_works(llama, rows):
    with pytest.raises(UserError, match=r"below the largest group \(embeddings\); the least budget that works is 8448"):
        fit(SFTModule(llama, tuning=Rotation(8447, every_n_steps=1)), in_order())


@pytest.mark.parametrize(
    ("written", "count"), [("400M", 4e8), ("1.5B", 15e8), ("1.2b", 12e8), (3e7, 3e7), ("30_000", 3e4)]
)
def test_a_budget_may_be_abridged(written, count):
    assert Rotation(written).max_active_params == count


@pytest.mark.parametrize(
    "settings", [{"max_active_params": "lots"}, {"churn": 1.5}, {"every_n_steps": 0}, {"masters_folder": "a"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Rotation(**settings)
