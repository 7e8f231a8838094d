import gc
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from lit_llm import DPOModule, Full, LoRA, PreferenceData, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit, trainer


@pytest.fixture
def computed(capsys):
    """Tells for how many pairs the reference was computed since it was last asked."""
    return lambda: sum(map(int, re.findall(r"log-probs, once, for (\d+)", capsys.readouterr().err)))


def in_order(source="pairs.jsonl", **settings):
    return PreferenceData(source, global_batch_size=4, shuffle=False, **settings)


def test_only_the_pairs_of_the_run_are_computed_and_once_for_all_epochs_and_betas(llama, pairs, computed):
    fit(DPOModule(llama), in_order(), max_steps=1)
    assert computed() == 4
    fit(DPOModule(llama), in_order(), max_epochs=3)
    assert computed() == 6
    fit(DPOModule(shutil.copytree(llama, "moved"), beta=0.5, tuning=LoRA()), in_order(holdout=3))
    assert computed() == 0


@pytest.mark.parametrize("change", ["one weight", "config", "precision", "rows", "quantising", "damage"])
@pytest.mark.slow
def test_the_cache_is_not_used_after_a_change(change, pairs, computed):
    def run(source="pairs.jsonl", precision="32-true", **settings):
        fit(DPOModule("model", **settings), in_order(source), precision=precision)

    tiny.saved("model")
    run()
    computed()
    if change == "one weight":
        model = tiny.model()
        model.model.layers[1].mlp.down_proj.weight.data[-1, -1] += 1e-3
        model.save_pretrained("model")
    if change == "damage":
        next(Path("cache/reference").glob("*.pt")).write_bytes(b"cut")
    changes = {
        "config": {"config_overrides": {"rope_theta": 50.0}},
        "precision": {"precision": "bf16-mixed"},
        "rows": {"source": tiny.write("other.jsonl", tiny.pairs(10, seed=1))},
        "quantising": {"tuning": LoRA(quantize="int8")},
    }

    run(**changes.get(change, {}))

    assert computed() == 10


def test_another_reference_gives_a_plain_loop_s_run_and_is_gone_before_the_first_step(llama, pairs):
    other = tiny.saved("other", seed=1, num_hidden_layers=3)
    alive = []

    def loss(margin, beta):
        models = [one for one in gc.get_objects() if type(one) is LlamaForCausalLM] if not alive else []
        alive.append([model for model in models if len(model.model.layers) == 3])
        return (1 - beta * margin).relu()

    module = DPOModule(llama, reference=other, loss=loss, **SGD)

    curves = fit(module, in_order())

    assert alive[0] == []
    expected, reference = (AutoModelForCausalLM.from_pretrained(one) for one in (llama, other))
    assert_same_run(
        curves, module.model, plain.train(expected, pairs, 4, loss_of=plain.dpo_loss(reference, "hinge")), expected
    )


@pytest.mark.parametrize(
    "tuning", [Full(), LoRA(), LoRA(bias="all", peft_options={"init_lora_weights": False})], ids=str
)
@pytest.mark.slow
def test_a_resumed_run_keeps_the_original_reference_even_for_new_pairs_and_with_no_cache(tuning, pairs):
    def run(**settings):
        module = DPOModule(tiny.saved("model", "gpt_neox"), tuning=tuning, **SGD)
        return module, fit(
            module, in_order(val_sources="pairs.jsonl" if "max_steps" not in settings else None), **settings
        )

    unbroken = run()[1]
    shutil.rmtree("cache/reference")
    run(max_steps=1)[0].trainer.save_checkpoint("first.ckpt")
    shutil.rmtree("cache/reference")

    _, rest = run(ckpt_path="first.ckpt")

    assert rest["train/loss"] == pytest.approx(unbroken["train/loss"][1:], abs=1e-5)
    assert rest["val/loss"] == pytest.approx(unbroken["val/loss"], abs=1e-5)


def test_resuming_with_another_reference_is_refused(llama, pairs):
    module = DPOModule(llama)
    fit(module, in_order(), max_steps=1)
    module.trainer.save_checkpoint("first.ckpt")

    with pytest.raises(UserError, match="the reference was step 0 and is other"):
        fit(DPOModule(llama, reference=tiny.saved("other")), in_order(), ckpt_path="first.ckpt")


def test_a_built_model_that_has_trained_cannot_be_its_own_reference_for_new_pairs(llama, pairs):
    module = DPOModule(AutoModelForCausalLM.from_pretrained(llama))
    fit(module, in_order(), max_steps=1)

    with pytest.raises(UserError, match="name the original model with `reference`"):
        trainer().validate(module, datamodule=PreferenceData(val_sources="pairs.jsonl"))


def test_a_reference_with_another_vocabulary_is_refused(llama, pairs):
    with pytest.raises(UserError, match="has another vocabulary"):
        fit(DPOModule(llama, reference=tiny.saved("other", vocab_size=257)), in_order())


@pytest.mark.parametrize("tuning", [Full(), LoRA()], ids=["full", "lora"])
@pytest.mark.slow
def test_a_module_from_a_checkpoint_scores_new_pairs_against_step_0(tuning, llama, pairs):
    module, new = DPOModule(llama, tuning=tuning, **SGD), tiny.pairs(3, seed=5)
    fit(module, in_order())
    module.trainer.save_checkpoint("last.ckpt")
    data = PreferenceData(val_sources=tiny.write("new.jsonl", new))

    (figures,) = trainer().validate(DPOModule.load_from_checkpoint("last.ckpt"), datamodule=data, verbose=False)

    expected = plain.dpo_loss(AutoModelForCausalLM.from_pretrained(llama))(module.model, new)
    assert figures["val/loss"] == pytest.approx(expected.item(), abs=2e-5)


def test_a_checkpoint_of_sft_is_no_start_for_dpo(llama, rows):
    fit(module := SFTModule(llama), SFTData("chats.jsonl"))
    module.trainer.save_checkpoint("last.ckpt")

    with pytest.raises(UserError, match="export it and name the export as `pretrained`"):
        DPOModule.load_from_checkpoint("last.ckpt")


def test_validating_in_another_precision_computes_the_reference_in_that_one(llama, pairs):
    settings, data = {"tuning": LoRA(), "optimizer": {"lr": 0}}, in_order(val_sources="pairs.jsonl")
    fit(module := DPOModule(llama, **settings), data)
    module.trainer.save_checkpoint("last.ckpt")

    (figures,) = trainer(precision="bf16-mixed").validate(
        DPOModule(llama, **settings), datamodule=data, ckpt_path="last.ckpt", verbose=False
    )

    assert figures["val/reward_margin"] == 0


@pytest.mark.parametrize("setting", [{"score": "all"}, {"score_source": True}, {"max_target_length": 9}], ids=str)
def test_settings_that_do_nothing_to_pairs_are_refused(setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} has no effect on pairs"):
        PreferenceData("pairs.jsonl", **setting)
