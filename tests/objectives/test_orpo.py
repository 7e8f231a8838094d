import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_llm import DPOModule, PreferenceData, UserError
from lit_llm.objectives import losses
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit, rarely, trainer

loaded = AutoModelForCausalLM.from_pretrained


def in_order(**settings):
    return PreferenceData("pairs.jsonl", global_batch_size=4, shuffle=False, **settings)


@pytest.mark.parametrize("tokens", [300, rarely(1), rarely(10_000)])
def test_three_steps_equal_a_plain_loop_with_no_reference(tokens, llama, pairs, capsys):
    module = DPOModule(llama, loss="orpo", beta=0.5, **SGD)
    expected = loaded(llama)

    curves = fit(module, in_order(micro_batch_tokens=tokens))

    assert_same_run(curves, module.model, plain.train(expected, pairs, 4, loss_of=plain.orpo_loss(0.5)), expected)
    assert "the reference" not in capsys.readouterr().err


@pytest.mark.slow
def test_dpo_weight_scales_all_of_it_and_sft_weight_adds_to_its_cross_entropy(llama, pairs):
    whole = plain.orpo_loss(0.1)(loaded(llama), pairs[:4]).item()
    cross_entropy = plain.orpo_loss(0)(loaded(llama), pairs[:4]).item()

    curves = fit(DPOModule(llama, loss="orpo", dpo_weight=0.5, sft_weight=2), in_order(), max_steps=1)

    assert curves["train/sft_loss"] == pytest.approx([cross_entropy], abs=1e-5)
    assert curves["train/loss"] == pytest.approx([0.5 * whole + 2 * cross_entropy], abs=1e-5)


def test_an_answer_that_the_model_is_sure_of_leaves_the_loss_and_its_gradient_finite():
    log_probs = torch.tensor([[0.0, -3.0], [-3.0, 0.0], [0.0, 0.0], [-900.0, -1e-9]], requires_grad=True)

    loss = losses.orpo(torch.zeros(4), 1.0, log_probs, tokens=torch.ones(4, 2))
    loss.sum().backward()

    assert loss.isfinite().all() and log_probs.grad.isfinite().all()
    assert loss[0] < loss[2] < loss[1] < loss[3]


def test_a_subclass_keeps_the_name_of_its_objective_which_its_checkpoints_have(llama):
    class Own(DPOModule):
        objective = "own DPO"

    assert Own(llama).settings.objective == "own DPO"
    assert DPOModule(llama, loss="orpo").settings.objective == "ORPO"


def test_a_reference_is_refused(llama):
    with pytest.raises(UserError, match="orpo has no reference"):
        DPOModule(llama, loss="orpo", reference="other")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trl.import_utils.TRLExperimentalWarning")
def test_the_odds_ratio_term_is_trl_s_on_the_same_token_ids(llama, pairs):
    """TRL's cross-entropy takes in the prompts too, so that term is another."""
    from datasets import Dataset
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    single = [row for row in pairs if len(row["chosen"]) == 1]
    features = [{} for _ in single]
    for row, own in zip(single, features, strict=True):
        for side in ("chosen", "rejected"):
            ids, labels = plain.encode(row["prompt"] + row[side])
            labels[: len(plain.encode(row["prompt"])[0])] = -100
            own |= {f"{side}_input_ids": ids.tolist(), f"{side}_labels": labels.tolist()}
            own[f"{side}_attention_mask"] = [1] * len(ids)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    config = ORPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, report_to="none")
    theirs = ORPOTrainer(loaded(llama), config, train_dataset=Dataset.from_list(single), processing_class=tokenizer)
    loss, metrics = theirs.get_batch_loss_metrics(theirs.model, theirs.data_collator(features))
    data = PreferenceData(val_sources=tiny.write("single.jsonl", single))

    (ours,) = trainer().validate(DPOModule(llama, loss="orpo", beta=0.3), datamodule=data, verbose=False)

    assert ours["val/loss"] - ours["val/sft_loss"] == pytest.approx(loss.item() - metrics["nll_loss"], abs=2e-6)
    assert ours["val/reward_margin"] == pytest.approx(metrics["rewards/margins"], abs=2e-6)


@pytest.mark.gpu
def test_bf16_on_cuda_stays_near_the_cpu(llama, pairs):
    module = DPOModule(llama, loss="orpo", beta=0.5, **SGD)

    curves = fit(module, in_order(), accelerator="cuda", devices=1, precision="bf16-mixed")

    expected = fit(DPOModule(llama, loss="orpo", beta=0.5, **SGD), in_order())
    assert module.policy_forward.kernel == "varlen"
    for tag in ("train/loss", "train/sft_loss", "train/grad_norm"):
        assert curves[tag] == pytest.approx(expected[tag], rel=0.03), tag
