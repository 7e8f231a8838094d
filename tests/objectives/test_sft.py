import copy

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from lit_llm import SFTData, SFTModule
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit, trainer


def in_order(source="chats.jsonl", **settings):
    return SFTData(source, global_batch_size=4, shuffle=False, **settings)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "split", [{}, {"share_prefixes": False}, {"micro_batch_tokens": 150}], ids=["shared", "unshared", "small passes"]
)
def test_three_steps_equal_a_plain_loop(family, split, rows, capsys):
    folder = tiny.saved("model", family)
    module, expected = SFTModule(folder, **SGD), AutoModelForCausalLM.from_pretrained(folder)

    curves = fit(module, in_order(**split))

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)
    said = [line for line in capsys.readouterr().err.splitlines() if "plain path" in line]
    assert len(said) == (family in tiny.PLAIN_FAMILIES)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("tokens", "accumulate"), [(1, 1), (97, 1), (260, 1), (10_000, 3), (10_000, 50)])
def test_how_a_step_is_split_changes_nothing(share, tokens, accumulate, llama, rows):
    module, expected = SFTModule(llama, **SGD), AutoModelForCausalLM.from_pretrained(llama)
    data = in_order(share_prefixes=share, micro_batch_tokens=tokens)

    curves = fit(module, data, accumulate_grad_batches=accumulate)

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)
    assert list(curves.points["train/loss"]) == [1, 2, 3]


@pytest.mark.parametrize("family", ["llama", "gemma2", "jamba"])
def test_gradient_checkpointing_runs_layers_twice_for_the_same_result(family, rows):
    expected = tiny.model(family)
    module = SFTModule(copy.deepcopy(expected), tokenizer=tiny.tokenizer(), gradient_checkpointing=True, **SGD)
    with_gradient = []
    norm = module.source.pretrained.model.layers[0].input_layernorm
    norm.register_forward_pre_hook(lambda *_: with_gradient.append(norm.training and torch.is_grad_enabled()))

    curves = fit(module, in_order())

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)
    assert sum(with_gradient) == 2 * (len(rows) if family == "jamba" else 3)


def test_a_built_model_and_a_dataset_train_like_a_folder_and_a_file(llama, rows):
    built, expected = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))

    curves = fit(SFTModule(built, **SGD), in_order(Dataset.from_list(rows)))

    assert_same_run(curves, built, plain.train(expected, rows, 4), expected)


def test_adamw_decays_matrices_and_spares_norms_and_biases(rows):
    folder = tiny.saved("model", "gpt_neox")
    options = {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 1e-3}
    module = SFTModule(folder, optimizer=options | {"weight_decay": 2.0}, schedule={"name": "constant"})
    expected = AutoModelForCausalLM.from_pretrained(folder)
    spared = {name for name, _ in expected.named_parameters() if "norm" in name or name.endswith("bias")}
    groups = [
        {
            "params": [one for name, one in expected.named_parameters() if (name in spared) == spare],
            "weight_decay": decay,
        }
        for spare, decay in ((True, 0.0), (False, 2.0))
    ]

    curves = fit(module, in_order())

    assert_same_run(
        curves, module.model, plain.train(expected, rows, 4, torch.optim.AdamW(groups, **options)), expected
    )
    assert module.trainer.optimizers[0].defaults["fused"]


@pytest.mark.parametrize("tokens", [1, 200, 10_000])
def test_validation_is_one_mean_over_all_scored_tokens_and_one_for_each_source(tokens, llama, rows):
    others = tiny.chats(3, seed=1)
    data = SFTData(val_sources=["chats.jsonl", tiny.write("others.jsonl", others)], micro_batch_tokens=tokens)
    model = AutoModelForCausalLM.from_pretrained(llama)
    _, counts, right = zip(*(plain.score(model, row["messages"]) for row in rows + others), strict=True)

    (figures,) = trainer().validate(SFTModule(llama), datamodule=data, verbose=False)

    assert figures["val/loss"] == pytest.approx(plain.sft_loss(model, rows + others).item(), abs=1e-5)
    assert figures["val/loss/others.jsonl"] == pytest.approx(plain.sft_loss(model, others).item(), abs=1e-5)
    assert figures["val/token_accuracy"] == pytest.approx(sum(right) / sum(counts))


def test_token_accuracy_is_the_share_of_targets_that_were_likeliest(llama, rows):
    model = AutoModelForCausalLM.from_pretrained(llama)
    plain.train(model, rows * 4, 4)
    _, counts, right = zip(*(plain.score(model, row["messages"]) for row in rows[:4]), strict=True)

    curves = fit(SFTModule(model), in_order(), max_steps=1)

    assert curves["train/token_accuracy"] == pytest.approx([sum(right) / sum(counts)])
    assert sum(right) > 5


def test_dropout_is_on_in_training_and_off_in_validation(rows):
    folder = tiny.saved("model", "gpt2", resid_pdrop=0.5)
    without = plain.sft_loss(AutoModelForCausalLM.from_pretrained(folder), rows).item()

    curves = fit(
        SFTModule(folder, optimizer={"lr": 0}), SFTData("chats.jsonl", val_sources="chats.jsonl"), max_epochs=2
    )

    assert curves["val/loss"] == pytest.approx([without, without], abs=1e-5)
    assert len({round(loss, 4) for loss in [without, *curves["train/loss"]]}) == 3


def test_the_model_can_generate_between_steps(llama, rows):
    module = SFTModule(llama, optimizer={"lr": 0})
    fit(module, in_order())
    prompt = {"input_ids": torch.tensor([[1, 2, 3]]), "max_new_tokens": 5}

    assert module.model.generate(**prompt).equal(AutoModelForCausalLM.from_pretrained(llama).generate(**prompt))


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_three_steps_on_cuda_equal_a_plain_loop(family, rows):
    folder = tiny.saved("model", family)
    module, expected = SFTModule(folder, **SGD), AutoModelForCausalLM.from_pretrained(folder).cuda()

    curves = fit(module, in_order(), accelerator="cuda", devices=1)

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_half_precision_on_cuda_takes_the_flash_kernel_and_stays_near_fp32(family, precision, rows):
    folder = tiny.saved("model", family)
    module = SFTModule(folder, **SGD)

    curves = fit(module, in_order(), accelerator="cuda", devices=1, precision=precision)

    assert module.policy_forward.kernel == "varlen"
    losses, _ = plain.train(AutoModelForCausalLM.from_pretrained(folder), rows, 4)
    assert curves["train/loss"] == pytest.approx(losses, rel=0.02)
