import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_llm import FeedbackData, KTOModule, LoRA, SFTData, UserError
from lit_llm.data.partners import partners
from tests import plain, tiny
from tests.running import SGD, assert_same_run, command, fit, rarely, trainer

loaded = AutoModelForCausalLM.from_pretrained


def in_order(**settings):
    return FeedbackData("feedback.jsonl", global_batch_size=4, shuffle=False, **settings)


def partnered(rows):
    others = partners(len(rows), seed=42)
    return [row | {"partner": rows[other]["completion"]} for row, other in zip(rows, others, strict=True)]


@pytest.fixture
def worse(llama):
    """A reference that finds every answer less likely than the policy does, so that the baseline is above 0."""
    model = loaded(llama)
    model.model.norm.weight.data *= 1.3
    model.save_pretrained("worse")
    tiny.tokenizer().save_pretrained("worse")
    return "worse"


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"beta": 0.3, "desirable_weight": 0.8, "undesirable_weight": 1.7}, 200),
        rarely({}, 1),
        rarely({}, 10_000),
        pytest.param({"loss": "apo_zero"}, 200, marks=pytest.mark.slow),
    ],
)
def test_three_steps_equal_a_plain_loop(settings, tokens, llama, feedback):
    module = KTOModule(llama, **settings, **SGD)
    expected = loaded(llama)

    curves = fit(module, in_order(micro_batch_tokens=tokens))

    steps = plain.train(expected, partnered(feedback), 4, loss_of=plain.kto_loss(loaded(llama), **settings))
    assert_same_run(curves, module.model, steps, expected)
    assert curves["train/reward_accuracy"][0] == 0.5
    assert max(curves["train/kl"]) > 0.1 if module.loss == "kto" else not curves["train/kl"]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "share"), [rarely("llama", False), rarely("bamba", True), ("bloom", True)])
def test_other_models_and_no_sharing_give_that_too(family, share, feedback):
    folder = tiny.saved("model", family)
    module = KTOModule(folder, gradient_checkpointing=True, **SGD)
    expected = loaded(folder)

    curves = fit(module, in_order(share_prefixes=share))

    steps = plain.train(expected, partnered(feedback), 4, loss_of=plain.kto_loss(loaded(folder)))
    assert_same_run(curves, module.model, steps, expected)


@pytest.mark.slow
def test_a_baseline_below_0_counts_as_0(llama, worse, feedback):
    assert sum(plain.log_ratio(loaded(worse), loaded(llama), row, "partner") for row in partnered(feedback)[:4]) < -1

    curves = fit(KTOModule(worse, reference=llama), in_order(), max_steps=1)

    expected = plain.kto_loss(loaded(llama), "apo_zero")(loaded(worse), feedback[:4])
    assert curves["train/kl"] == [0]
    assert curves["train/loss"] == pytest.approx([expected.item()], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "prefix", "tokens"), [("validate", "val", 1), ("test", "test", 10_000)])
def test_a_held_out_split_has_one_baseline_and_means_by_label(stage, prefix, tokens, llama, worse, feedback):
    policy, reference = loaded(llama), loaded(worse)
    ratios = torch.tensor([plain.log_ratio(policy, reference, row).item() for row in feedback])
    log_probs = torch.tensor([plain.answer_score(policy, row, "completion")[0].item() for row in feedback])
    is_good = torch.tensor([row["label"] for row in feedback])
    expected = {
        "loss": plain.kto_loss(reference)(policy, partnered(feedback)).item(),
        "kl": plain.kto_baseline(policy, reference, partnered(feedback)),
        "reward_chosen": 0.1 * ratios[is_good].mean(),
        "reward_rejected": 0.1 * ratios[~is_good].mean(),
        "reward_margin": 0.1 * (ratios[is_good].mean() - ratios[~is_good].mean()),
        "reward_accuracy": ((ratios[is_good] > 0).float().mean() + (ratios[~is_good] < 0).float().mean()) / 2,
        "log_prob_chosen": log_probs[is_good].mean(),
        "log_prob_rejected": log_probs[~is_good].mean(),
    }
    data = FeedbackData(val_sources="feedback.jsonl", test_sources="feedback.jsonl", micro_batch_tokens=tokens)

    (found,) = getattr(trainer(), stage)(KTOModule(llama, reference=worse), datamodule=data, verbose=False)

    assert expected["kl"] > 1
    assert {name: found[f"{prefix}/{name}"] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, abs=1e-4
    )


@pytest.mark.slow
def test_a_step_or_a_split_with_one_label_logs_nothing_of_the_other(llama, feedback, capsys):
    tiny.write("bad.jsonl", feedback[1:2])
    data = FeedbackData("feedback.jsonl", val_sources="bad.jsonl", global_batch_size=1, shuffle=False)
    module = KTOModule(llama, tuning=LoRA(), optimizer={"lr": 0.01})

    curves = fit(module, data, max_steps=3, val_check_interval=3)

    assert all(torch.tensor(curves[tag]).isfinite().all() for tag in curves.points)
    assert list(curves.points["train/log_prob_rejected"]) == [2]
    assert list(curves.points["train/log_prob_chosen"]) == list(curves.points["train/token_accuracy"]) == [1, 3]
    assert curves["train/reward_margin"] == []
    assert module.history.state.last["train/log_prob_rejected"][0] == 2
    assert curves["val/kl"] == [0] and curves["val/reward_rejected"]
    assert curves["val/reward_chosen"] == curves["val/reward_margin"] == curves["val/token_accuracy"] == []
    said = capsys.readouterr().err
    assert "the validation split has one row" in said and "every validation row is labelled bad" in said


@pytest.mark.slow
def test_the_reference_computes_a_prompt_once_for_both_answers_and_only_in_the_first_epoch(llama):
    rows = [{"prompt": letter * 30, "completion": letter * 5, "label": letter == "a"} for letter in "ab"]
    module = KTOModule(llama, tuning=LoRA())
    data = FeedbackData(tiny.write("two.jsonl", rows))
    fit(module, data, max_steps=0)
    seen = []
    module.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))

    fit(module, data, max_epochs=2)

    prompt = 30 + 4
    assert seen == [2 * (prompt + 5 + 5)] + [2 * (prompt + 5)] * 4


@pytest.mark.slow
def test_a_label_that_has_changed_stops_a_resume(llama, feedback, capsys):
    line = f"fit --model KTOModule --data FeedbackData --model.pretrained {llama} --data.sources feedback.jsonl"
    line += " --data.global_batch_size 4 --export.model false --trainer.default_root_dir run"
    assert command(f"{line} --trainer.max_steps 1") == 0
    feedback[5]["label"] = not feedback[5]["label"]
    tiny.write("feedback.jsonl", feedback)

    assert command(f"{line} --trainer.max_steps 2 --ckpt_path last") != 0

    assert "the digest of the training tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "weight", "settings", "expected"),
    [
        ("1110", 1, {}, "3 good and 1 bad examples, so the good ones weigh 3 times"),
        ("10000", 1, {}, "set model.desirable_weight to 4 and model.undesirable_weight to 1"),
        ("1110", 1, {"undesirable_weight": 3}, None),
        ("11100", 1, {}, None),
        ("1100", 1, {"desirable_weight": 0.2}, "the bad ones weigh 5 times"),
        ("1110", 3, {}, None),
        ("1111", 1, {}, "every training row is labelled good"),
    ],
)
def test_labels_that_are_far_out_of_balance_get_a_warning(labels, weight, settings, expected, llama, capsys):
    """`weight` is that of a source of the bad rows."""
    sources = []
    for label in sorted(set(labels)):
        rows = [{"prompt": f"{number}?", "completion": "so", "label": label} for number in range(labels.count(label))]
        sources.append({"path": tiny.write(f"{label}.jsonl", rows), "weight": weight if label == "0" else 1})
    prepared = FeedbackData(sources).prepare(plain.TOKENIZER)

    for check in KTOModule(llama, **settings).settings.data_checks:
        check(prepared)

    said = " ".join(capsys.readouterr().err.split())
    assert expected in said if expected else "Warning" not in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "sigmoid"}, "use kto or apo_zero"),
        ({"beta": 0}, "beta must be above 0"),
        ({"desirable_weight": -1}, "desirable_weight must be above 0"),
        ({"undesirable_weight": float("nan")}, "undesirable_weight must be above 0"),
        ({}, "KTOModule needs FeedbackData"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, llama, feedback):
    with pytest.raises(UserError, match=message):
        fit(KTOModule(llama, **settings), SFTData("feedback.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "trl_name"), [("kto", "kto"), ("apo_zero", "apo_zero_unpaired")])
def test_the_loss_is_trl_s_where_its_micro_batch_is_the_whole_step(name, trl_name, llama, worse, feedback):
    """TRL gives each prompt the answer of the row before, so it gets the rows in the order of our ring.

    It shuffles only those for training.
    """
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    partner_of = partners(len(feedback), seed=42)
    ring = [0]
    while len(ring) < len(feedback):
        ring.insert(0, partner_of[ring[0]])
    rows = [
        {
            "prompt": plain.TOKENIZER.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False),
            "completion": row["completion"][0]["content"],
            "label": row["label"],
        }
        for row in (feedback[index] for index in ring)
    ]
    settings = {"beta": 0.3, "desirable_weight": 0.8, "undesirable_weight": 1.7}
    on_cpu = {"use_cpu": True, "bf16": False, "report_to": "none"}
    config = KTOConfig("trl", loss_type=trl_name, per_device_train_batch_size=len(rows), **settings, **on_cpu)
    dataset = Dataset.from_list(rows)
    theirs = KTOTrainer(
        loaded(llama),
        loaded(worse),
        config,
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tiny.tokenizer(),
    )
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.eval_dataset)))

    curves = fit(KTOModule(llama, reference=worse, loss=name, **settings), FeedbackData("feedback.jsonl"))

    assert curves["train/loss"] == pytest.approx([expected.item()], abs=2e-5)


@pytest.mark.gpu
def test_bf16_on_cuda_stays_near_the_cpu(llama, feedback):
    module = KTOModule(llama, **SGD)
    settings = {"val_sources": "feedback.jsonl", "micro_batch_tokens": 300}

    curves = fit(module, in_order(**settings), accelerator="cuda", devices=1, precision="bf16-mixed")

    expected = fit(KTOModule(llama, **SGD), in_order(**settings))
    assert module.policy_forward.kernel == "varlen"
    assert min(expected["train/kl"][-1], expected["val/kl"][-1]) > 1
    for tag in ("train/loss", "val/loss"):
        assert curves[tag] == pytest.approx(expected[tag], abs=0.01), tag
    for tag in ("train/kl", "val/kl"):
        assert curves[tag] == pytest.approx(expected[tag], rel=0.05, abs=0.1), tag
