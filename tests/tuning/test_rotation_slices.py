"""The embeddings and the head train in slices of rows, wherever `every_n_steps` is left out."""

import copy
import re

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lit_llm import DistillModule, DPOModule, PreferenceData, Rotation, SFTData, SFTModule, UserError
from lit_llm.model.sliced_weight import SlicedWeight
from tests import plain, tiny
from tests.running import fit, matrix, rarely

BUDGET = 8000  # below the 8,448 of the tiny models' embeddings
ADAM = {"lr": 1e-2, "eps": 1e-3}  # Adam multiplies a small gradient's rounding error by lr / eps
CONSTANT = {"name": "constant"}


def in_order():
    return SFTData("chats.jsonl", global_batch_size=1, shuffle=False)


def weights_of(module):
    return copy.deepcopy(module.whole_policy().model.state_dict())


class Turns(L.Callback):
    """At each step, what is active: (a weight's name, its first row, the row after its last)."""

    def __init__(self):
        self.active = []
        self.moments = []

    def on_train_batch_end(self, trainer, module, *_):
        model = module.model
        active = {(name, 0, len(one)) for name, one in model.named_parameters() if one.requires_grad}
        names = {one: name for name, one in model.named_parameters()}
        ends = {"embeddings": model.get_input_embeddings(), "head": model.get_output_embeddings()}
        for end, start, stop in re.findall(r"(\w+)\[(\d+):(\d+)\]", module.policy.active.description()):
            active.add((names[ends[end].weight], int(start), int(stop)))
        self.active.append(active)
        self.moments.append(sum(one["exp_avg"].numel() for one in trainer.optimizers[0].state.values()))


def train_plainly(model, rows, turns):
    """Whole gradients, and an Adam for each active range of rows."""
    weights = dict(model.named_parameters())
    optimizers = {}
    losses = []
    for row, active in zip(rows, turns, strict=False):
        model.zero_grad()
        loss = plain.sft_loss(model, [row])
        loss.backward()
        losses.append(loss.item())
        optimizers = {key: optimizers.get(key) for key in active}
        for name, start, stop in active:
            optimizer = optimizers[name, start, stop] or torch.optim.Adam([weights[name].data[start:stop]], **ADAM)
            optimizers[name, start, stop] = optimizer
            optimizer.param_groups[0]["params"][0].grad = weights[name].grad[start:stop]
            optimizer.step()
    return losses


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": False}, {"attention": "plain", "gradient_checkpointing": True}),
        rarely("gemma2", {"pad_token_id": 101}, {}),  # scaled embeddings, a soft cap, and a row with no gradient
    ],
    ids=["tied", "untied", "gemma"],
)
def test_a_run_is_that_of_whole_gradients_applied_to_the_active_rows(family, config, settings, rows):
    folder = tiny.saved("model", family, **config)
    module = SFTModule(folder, tuning=Rotation(BUDGET), optimizer=ADAM, schedule=CONSTANT, **settings)
    turns = Turns()

    curves = fit(module, in_order(), callbacks=[turns], gradient_clip_val=None)
    module.export("out")

    expected = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert curves["train/loss"] == pytest.approx(train_plainly(expected, rows, turns.active), abs=2e-5)
    exported = AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(exported, expected.state_dict(), rtol=0, atol=2e-5)
    assert turns.moments == curves["rotation/active_params"]
    assert max(turns.moments) <= BUDGET
    trained = {(name, row) for name, start, stop in set().union(*turns.active) for row in range(start, stop)}
    assert trained == {(name, row) for name, weight in expected.named_parameters() for row in range(len(weight))}


@pytest.mark.parametrize(
    "use",
    [
        lambda weight, x, ids: F.embedding(ids, weight, padding_idx=3),
        lambda weight, x, ids: F.linear(x, weight).tanh(),
        lambda weight, x, ids: x @ weight.T,
        lambda weight, x, ids: torch.cat([weight, weight[ids[0]]]),
    ],
    ids=["lookup", "projection", "transposed", "indexed"],
)
def test_any_use_of_a_sliced_weight_gives_the_slices_their_part_of_the_gradient(use):
    torch.manual_seed(0)
    whole = torch.randn(12, 5, requires_grad=True)
    x = torch.randn(2, 7, 5)
    ids = torch.arange(14).view(2, 7) % 12
    slices = [(rows, whole.detach()[rows].requires_grad_()) for rows in (slice(2, 5), slice(9, 12))]

    found = use(SlicedWeight(whole.detach(), slices), x, ids)
    expected = use(whole, x, ids)
    (found.square().sum() + expected.square().sum()).backward()

    assert found.equal(expected)
    for rows, part in slices:
        torch.testing.assert_close(part.grad, whole.grad[rows])


@pytest.mark.parametrize("objective", ["dpo", "distillation"])
@pytest.mark.slow
def test_a_step_of_another_objective_moves_the_active_rows_as_full_training_does(objective, llama, rows, pairs):
    def change(tuning):
        settings = {"tuning": tuning, "optimizer": {"name": "sgd", "lr": 1.0}}
        if objective == "dpo":
            module = DPOModule(llama, **settings)
            data = PreferenceData("pairs.jsonl")
        else:
            module = DistillModule(llama, teacher=tiny.saved("teacher", num_hidden_layers=1), **settings)
            data = SFTData("chats.jsonl")
        fit(module, data, gradient_clip_val=None)
        return module.model.lm_head.weight.detach() - AutoModelForCausalLM.from_pretrained(llama).lm_head.weight

    sliced = change(Rotation(13_000))

    moved = sliced.any(1)
    assert 0 < moved.sum() < len(moved)
    torch.testing.assert_close(sliced[moved], change(None)[moved], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("device", "precision", "optimizer", "quantized"),
    [
        *matrix(
            ["cpu"],
            ["32-true", "bf16-mixed"],
            ["adamw", "adamw_8bit"],
            [None, "in memory", "mapped"],
            usual=lambda *case: case[1:] in {("32-true", "adamw", None), ("bf16-mixed", "adamw_8bit", "mapped")},
        ),
        *(
            pytest.param("cuda", *case, marks=pytest.mark.gpu)
            for case in (("bf16-mixed", "adamw", None), ("bf16-mixed", "adamw_8bit", "in memory"))
        ),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_has_the_validated_weights_and_resumes_exactly(
    device, precision, optimizer, quantized, llama, rows
):
    def run(**settings):
        folder = "masters" if quantized == "mapped" else None
        tuning = Rotation(BUDGET, quantize_inactive=bool(quantized), masters_folder=folder)
        module = SFTModule(llama, tuning=tuning, optimizer={"name": optimizer, "lr": 0.01})
        data = SFTData("chats.jsonl", val_sources="chats.jsonl", global_batch_size=1)
        curves = fit(module, data, accelerator=device, devices=1, precision=precision, val_check_interval=1, **settings)
        return curves, weights_of(module)

    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, auto_insert_metric_name=False, every_n_train_steps=1)
    curves, weights = run(callbacks=[saver], enable_checkpointing=True)

    base = AutoModelForCausalLM.from_pretrained(llama).state_dict()
    assert all((weights[name].cpu() != base[name]).view(len(base[name]), -1).any(1).all() for name in base)
    rounding = 0 if device == "cpu" else 2e-3  # flash attention's backward pass adds in any order
    for step in (3, 4):
        rest, resumed = run(ckpt_path=f"saved/{step}.ckpt")
        for tag in ("train/loss", "val/loss"):
            assert rest[tag][step - 10 :] == pytest.approx(curves[tag][step:], rel=0, abs=rounding)
        if device == "cpu":
            torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
        saved = SFTModule.load_from_checkpoint(f"saved/{step}.ckpt").whole_policy().model
        error = 1e-5 if (precision, quantized) == ("32-true", None) else 0.02
        assert plain.sft_loss(saved, rows).item() == pytest.approx(curves["val/loss"][step - 1], abs=error)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.slow
def test_resuming_within_a_turn_is_exact_although_the_run_is_now_shorter(quantize, llama, rows):
    def run(**settings):
        tuning = Rotation(BUDGET, churn=1, quantize_inactive=quantize)
        module = SFTModule(llama, tuning=tuning, optimizer=ADAM, schedule=CONSTANT)
        return fit(module, in_order(), max_epochs=-1, **settings)["train/loss"], module

    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 5:
                trainer.save_checkpoint("5.ckpt")
            trainer.should_stop = trainer.global_step == 9

    losses, unbroken = run(max_steps=70, callbacks=[Stop()])
    rest, resumed = run(max_steps=9, ckpt_path="5.ckpt")

    assert 5 % unbroken.policy.active.pace.turn
    assert rest == losses[5:]
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=0, atol=0)


def test_a_quantised_table_follows_its_slices_and_rounding_never_reaches_its_master(rows):
    tiny.model().bfloat16().save_pretrained("narrow")
    tiny.tokenizer().save_pretrained("narrow")
    module = SFTModule("narrow", tuning=Rotation(BUDGET, quantize_inactive=True), optimizer={"lr": 0.01})

    fit(module, in_order())

    master = weights_of(module)["lm_head.weight"]
    rounded = module.model.lm_head.weight.dequantized()
    assert not master.equal(master.bfloat16().float())
    assert 0 < ((rounded - master).abs() / master.abs().amax(1, keepdim=True)).max() < 0.6 / 127


@pytest.mark.parametrize("owner", ["the module", "the model"])
@pytest.mark.slow
def test_an_optimizer_of_ones_own_trains_the_slices(owner, llama, rows):
    class Own(SFTModule):
        def configure_optimizers(self):
            return torch.optim.Adam((self if owner == "the module" else self.model).parameters(), **ADAM)

    module = Own(llama, tuning=Rotation(BUDGET))
    turns = Turns()

    curves = fit(module, in_order(), callbacks=[turns], gradient_clip_val=None)

    expected = AutoModelForCausalLM.from_pretrained(llama)
    assert curves["train/loss"] == pytest.approx(train_plainly(expected, rows, turns.active), abs=2e-5)
    torch.testing.assert_close(weights_of(module), expected.state_dict(), rtol=0, atol=2e-5)


def test_a_table_that_another_kind_of_module_shares_stays_whole():
    model = tiny.model()
    assert "embeddings[0:132]" in [group.name for group in Rotation().groups(model)]

    model.model.norm.table = model.get_input_embeddings().weight

    assert "embeddings" in [group.name for group in Rotation().groups(model)]


def test_the_least_budget_that_a_refusal_names_works_and_one_less_does_not(llama, rows):
    mlp = AutoModelForCausalLM.from_pretrained(llama).model.layers[-1].mlp
    least = sum(weight.numel() for weight in mlp.parameters()) + 2 * mlp.hidden_size  # with its norm, and the last

    with pytest.raises(UserError, match=f"the least budget that works is {least}$"):
        fit(SFTModule(llama, tuning=Rotation(least - 1)), in_order())
    curves = fit(SFTModule(llama, tuning=Rotation(least)), in_order())

    assert curves["rotation/coverage"][-1] == 1
