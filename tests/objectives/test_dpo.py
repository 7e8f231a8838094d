import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from lit_llm import DPOModule, LoRA, PreferenceData, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit, trainer

LOSSES = {
    "sigmoid": {},
    "smoothed": {"label_smoothing": 0.2, "beta": 0.3},
    "hinge": {"loss": "hinge"},
    "ipo": {"loss": "ipo", "beta": 0.5},
    "simpo": {"loss": "simpo", "beta": 2.0, "target_margin": 0.7},
    "with sft": {"dpo_weight": 0.5, "sft_weight": 0.3},
}


def in_order(**settings):
    return PreferenceData("pairs.jsonl", global_batch_size=4, shuffle=False, **settings)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("settings", LOSSES.values(), ids=LOSSES)
@pytest.mark.slow
def test_each_loss_equals_a_plain_loop(settings, llama, pairs):
    module, expected = DPOModule(llama, **settings, **SGD), loaded(llama)

    curves = fit(module, in_order(micro_batch_tokens=300))

    steps = plain.train(expected, pairs, 4, loss_of=plain.dpo_loss(loaded(llama), **settings))
    assert_same_run(curves, module.model, steps, expected)


@pytest.mark.parametrize(("family", "share"), [("llama", False), ("gemma2", True), ("phi", True), ("bloom", True)])
@pytest.mark.slow
def test_other_models_and_no_sharing_give_that_too(family, share, pairs):
    folder = tiny.saved("model", family)
    module, expected = DPOModule(folder, gradient_checkpointing=True, **SGD), loaded(folder)

    curves = fit(module, in_order(share_prefixes=share))

    assert_same_run(
        curves, module.model, plain.train(expected, pairs, 4, loss_of=plain.dpo_loss(loaded(folder))), expected
    )


def test_a_pair_s_prompt_and_common_opening_pass_through_the_model_once(llama, pairs):
    tiny.write("one.jsonl", pairs[1:2])
    module, seen = DPOModule(llama, loss="simpo"), []
    fit(module, PreferenceData("one.jsonl"))
    module.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))

    fit(module, PreferenceData("one.jsonl"))

    shared = len(plain.encode(pairs[1]["prompt"])[0]) + 1 + len("as far as I can tell, ")
    rests = [len(pairs[1][side][0]["content"]) - len("as far as I can tell, ") for side in ("chosen", "rejected")]
    assert seen == [shared + sum(rests)]


def test_rewards_and_log_probs_are_logged_for_training_and_validation(llama, pairs):
    other = tiny.saved("other", seed=1)
    sums = {
        (model, side): torch.tensor([plain.answer_score(loaded(model), row, side)[0].item() for row in pairs[:4]])
        for model in (llama, other)
        for side in ("chosen", "rejected")
    }
    chosen, rejected = (0.1 * (sums[llama, side] - sums[other, side]) for side in ("chosen", "rejected"))
    data = in_order(val_sources=tiny.write("four.jsonl", pairs[:4]))

    curves = fit(DPOModule(llama, reference=other, optimizer={"lr": 0}), data)

    expected = {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": (chosen > rejected).float(),
        "log_prob_chosen": sums[llama, "chosen"],
        "log_prob_rejected": sums[llama, "rejected"],
    }
    for name, values in expected.items():
        assert [curves[f"{split}/{name}"][0] for split in ("train", "val")] == pytest.approx(
            [values.mean().item()] * 2, abs=1e-4
        )


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("family", "rates"), [("gpt2", {"resid_pdrop": 0.5}), ("opt", {"dropout": 0.5, "pad_token_id": 1})]
)
@pytest.mark.slow
def test_dropout_is_off_in_policy_and_reference(family, rates, checkpointing, pairs):
    folder = tiny.saved("model", family, **rates)
    module = DPOModule(folder, tuning=LoRA(dropout=0.5), optimizer={"lr": 0}, gradient_checkpointing=checkpointing)

    assert fit(module, in_order())["train/loss"] == pytest.approx([math.log(2)] * 3, abs=1e-6)


@pytest.mark.parametrize("tuning", [None, LoRA(), LoRA(use_dora=True), LoRA(quantize="int4")], ids=str)
@pytest.mark.slow
def test_after_an_sft_adapter_the_first_loss_is_ln_2_and_the_export_holds_both(tuning, llama, rows, pairs):
    first = SFTModule(llama, tuning=LoRA(), optimizer={"lr": 0.05})
    fit(first, SFTData("chats.jsonl", global_batch_size=4))
    first.export_adapter("sft")
    second = DPOModule(llama, adapters="sft", tuning=tuning, optimizer={"lr": 0.01})

    losses = fit(second, in_order())["train/loss"]
    second.export("both")

    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) != losses[1]
    torch.testing.assert_close(plain.logits(loaded("both")), plain.logits(second.model), atol=1e-4, rtol=0)


def anchored(margin, beta, log_probs, tokens):
    return F.softplus(-beta * margin) - log_probs[:, 0] / tokens[:, 0]


@pytest.mark.parametrize("loss", [anchored, f"{__name__}.anchored"], ids=["function", "import path"])
def test_a_loss_of_the_user_s_gets_the_values_that_it_names(loss, llama, pairs):
    scores = [plain.answer_score(loaded(llama), row, "chosen") for row in pairs[:4]]

    curves = fit(DPOModule(llama, loss=loss), in_order(), max_steps=1)

    assert curves["train/loss"] == pytest.approx([math.log(2) - sum(w.item() / n for w, n in scores) / 4], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "cpo"}, 'the loss "cpo" is unknown; use sigmoid, hinge, ipo, simpo'),
        ({"loss": "kto"}, "it takes single answers, with --model KTOModule"),
        ({"loss": "hinge", "label_smoothing": 0.1}, "label_smoothing has no effect on the loss hinge"),
        ({"target_margin": 1}, "target_margin has no effect on the loss sigmoid"),
        ({"loss": "simpo", "reference": "other"}, "simpo has no reference"),
        ({"beta": 0}, "beta must be above 0"),
        ({"dpo_weight": 0}, "nothing to learn"),
        ({"loss": lambda margin, beta: margin.mean()}, "must return one value a pair"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, llama, pairs):
    with pytest.raises(UserError, match=message):
        fit(DPOModule(llama, **settings), in_order())


@pytest.mark.parametrize(
    ("module", "data", "file", "message"),
    [
        (DPOModule, PreferenceData, "chats.jsonl", "(?s)SFTModule.*chosen|chosen.*SFTModule"),
        (SFTModule, SFTData, "pairs.jsonl", "DPOModule"),
        (DPOModule, SFTData, "pairs.jsonl", "DPOModule needs PreferenceData"),
    ],
)
def test_rows_of_the_wrong_kind_name_the_module_that_takes_them(module, data, file, message, llama, rows, pairs):
    with pytest.raises(UserError, match=message):
        fit(module(llama), data(file))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sigmoid", "hinge", "ipo"])
def test_the_loss_is_trl_s_on_the_same_token_ids(name, llama, pairs):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    single, other = [row for row in pairs if len(row["chosen"]) == 1], tiny.saved("other", seed=1)
    ids = [
        {"prompt_ids": plain.TOKENIZER.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]}
        for row in single
    ]
    for row, own in zip(single, ids, strict=True):
        own |= {
            f"{side}_ids": plain.TOKENIZER.encode(row[side][0]["content"] + "<|end|>")
            for side in ("chosen", "rejected")
        }
    config = DPOConfig("trl", loss_type=name, beta=0.3, use_cpu=True, bf16=False, report_to="none")
    theirs = DPOTrainer(
        loaded(llama), loaded(other), config, train_dataset=Dataset.from_list(single), processing_class=tiny.tokenizer()
    )
    data = PreferenceData(val_sources=tiny.write("single.jsonl", single))

    (ours,) = trainer().validate(DPOModule(llama, reference=other, loss=name, beta=0.3), datamodule=data, verbose=False)

    assert ours["val/loss"] == pytest.approx(
        theirs.compute_loss(theirs.model, theirs.data_collator(ids)).item(), abs=2e-5
    )
