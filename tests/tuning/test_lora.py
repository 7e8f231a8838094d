import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_llm import LoRA, SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit

VARIANTS = {
    "default": {},
    "chosen layers": {"target_modules": ["q_proj", "down_proj"]},
    "a pattern": {"target_modules": r".*\.1\..*_proj"},
    "excluded layers": {"exclude_modules": ["v_proj"]},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "an adapted head": {"target_modules": ["q_proj", "lm_head"]},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


def in_order(**settings):
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False, **settings)


def assert_exports_agree(module, base):
    trained = plain.logits(module.model)
    module.export("merged")
    module.export_adapter("adapter")
    for model in (AutoModelForCausalLM.from_pretrained("merged"), PeftModel.from_pretrained(base, "adapter")):
        torch.testing.assert_close(plain.logits(model), trained, rtol=0, atol=2e-5)
    assert plain.logits(module.model).equal(trained)


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_lora_equals_a_plain_loop_with_peft_and_so_do_its_exports(options, checkpointing, llama, rows):
    module = SFTModule(llama, tuning=LoRA(r=4, alpha=8, **options), gradient_checkpointing=checkpointing, **SGD)
    fit(module, in_order(), max_steps=0)
    config = LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | options)
    expected = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    expected.load_state_dict(copy.deepcopy(module.model.state_dict()))

    curves = fit(module, in_order())

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)
    assert module.supports_trees
    assert_exports_agree(module, AutoModelForCausalLM.from_pretrained(llama))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.slow
def test_lora_trains_and_merges_in_every_family(family, rows):
    folder = tiny.saved("model", family)
    module = SFTModule(folder, tuning=LoRA(), optimizer={"lr": 0.01})

    curves = fit(module, SFTData("chats.jsonl"), max_epochs=3)

    assert curves["train/loss"][2] < curves["train/loss"][0] - 0.01
    assert module.supports_trees == (family in tiny.FAST_FAMILIES)
    assert_exports_agree(module, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_get_rows_that_lora_trains_and_exports(tied, rows):
    folder = tiny.saved("model", vocab_size=260, tie_word_embeddings=tied)
    module = SFTModule(folder, tuning=LoRA(), added_tokens=["river", "seven"], **SGD)
    fit(module, in_order(), max_steps=0)
    module.export("before")

    fit(module, in_order())

    base = AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(262)
    assert_exports_agree(module, base)
    before, after = (AutoModelForCausalLM.from_pretrained(name) for name in ("before", "merged"))
    for end in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (before.state_dict()[end] != after.state_dict()[end]).any(1).nonzero().flatten().tolist() == [260, 261]
    assert AutoTokenizer.from_pretrained("merged").encode("river") == [260]


def test_chat_tokens_that_a_base_model_never_used_are_trained(rows, capsys):
    folder = tiny.saved("model", template=None)
    module = SFTModule(folder, tuning=LoRA(), **SGD)

    fit(module, in_order(chat_template=tiny.TEMPLATE))

    module.export("merged")
    before, after = (AutoModelForCausalLM.from_pretrained(name).lm_head.weight for name in (folder, "merged"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [257, 258, 259]
    assert "also trains the embeddings of 3 tokens" in capsys.readouterr().err


def test_a_target_that_matches_nothing_is_named_even_beside_one_that_does(llama, rows):
    with pytest.raises(UserError, match=r'has no "k_prog"; its layers are .*k_proj'):
        fit(SFTModule(llama, tuning=LoRA(target_modules=["q_proj", "k_prog"])), in_order())
