import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_llm import DPOModule, LoRA, PreferenceData, SFTData, SFTModule, UserError
from lit_llm.inference.trained_model import Placement, TrainedModel
from tests import families, plain, tiny
from tests.adapters import assert_same_logits, random_adapter
from tests.running import SGD, assert_same_run, command, fit

FILE = "first/adapter_model.safetensors"
pytestmark = pytest.mark.usefixtures("rows")


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def in_order():
    return SFTData("chats.jsonl", global_batch_size=4, shuffle=False)


@pytest.mark.parametrize(
    "options",
    [
        {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "up_proj"], "rank_pattern": {"up_proj": 2}},
        {"use_dora": True, "modules_to_save": ["norm"], "trainable_token_indices": [257, 5]},
    ],
    ids=["ranks", "dora and rows"],
)
def test_training_goes_on_as_it_does_in_peft(options, llama, rows):
    random_adapter(loaded(llama), "first", **options)
    expected = PeftModel.from_pretrained(loaded(llama), "first", is_trainable=True)
    module = SFTModule(llama, tuning=LoRA(init_from="first"), **SGD)

    curves = fit(module, in_order())
    module.export_adapter("second")

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)
    assert_same_logits(PeftModel.from_pretrained(loaded(llama), "second"), expected)
    both, _ = SFTModule(llama, adapters=["first", "second"]).source.load(torch.float32, seed=0)
    assert_same_logits(both, expected)


def test_it_brings_its_tokens_and_takes_more(rows):
    base = tiny.saved("base", vocab_size=260)
    first = SFTModule(base, tuning=LoRA(), added_tokens=["river"], **SGD)
    fit(first, in_order())
    first.export_adapter("first")
    second = SFTModule(base, tuning=LoRA(init_from="first"), added_tokens=["seven"], optimizer={"lr": 0})

    fit(second, in_order())
    second.export_adapter("second")

    assert second.tokenizer.convert_tokens_to_ids(["river", "seven"]) == [260, 261]
    before, after = load_file(FILE), load_file("second/adapter_model.safetensors")
    (key,) = (key for key in after if key.endswith("trainable_tokens_delta"))
    assert len(after[key]) == 2
    torch.testing.assert_close(after | {key: after[key][:1]}, before)


def test_dpo_s_reference_is_the_model_with_the_adapter_even_if_its_folder_is_rewritten(llama, pairs):
    for _ in range(2):
        random_adapter(loaded(llama), "first")
        module = DPOModule(llama, tuning=LoRA(init_from="first"), optimizer={"lr": 0})

        assert fit(module, PreferenceData("pairs.jsonl"))["train/loss"] == pytest.approx([math.log(2)], abs=1e-6)


@pytest.mark.slow
def test_a_run_resumes_and_exports_from_another_folder(llama, monkeypatch):
    random_adapter(loaded(llama), "first", r=2)
    run = f"fit --model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 4 --model.tuning LoRA"
    run += " --model.tuning.init_from first --model.schedule.name constant --trainer.default_root_dir"

    assert command(f"{run} whole") == command(f"{run} parts --trainer.max_steps 1") == 0
    assert command(f"{run} parts --ckpt_path last") == 0
    monkeypatch.chdir("whole")
    assert command("export ../parts again --adapter") == 0

    torch.testing.assert_close(*(load_file(f"{one}/adapter_model.safetensors") for one in ("again", "adapter")))
    assert "r: 2\n" in Path("again/README.md").read_text()


@pytest.mark.slow
def test_the_run_s_base_has_the_first_adapter_and_its_own_adapter_loads_alone(llama):
    first = random_adapter(loaded(llama), "first")
    run = (
        f"fit --model.pretrained {llama} --data.sources chats.jsonl --model.tuning LoRA --model.tuning.init_from first"
    )
    assert command(f"{run} --trainer.default_root_dir run") == 0
    on_cpu = Placement(torch.device("cpu"), torch.float32)

    for _ in ("with checkpoints", "without"):
        trained = TrainedModel.named("run/adapter")
        assert_same_logits(trained.load(on_cpu), loaded("run/model"))
        assert_same_logits(on_cpu.load(trained.run.base(False)), first)
        shutil.rmtree("run/checkpoints", ignore_errors=True)


@pytest.mark.slow
def test_an_adapter_for_the_text_model_alone_goes_on_in_the_shipped_class(rows):
    base = families.saved("base", "Qwen3.5")
    first = random_adapter(loaded(base), "first", modules_to_save=["lm_head"])
    module = SFTModule(base, tuning=LoRA(init_from="first"))

    losses = fit(module, SFTData("chats.jsonl"))["train/loss"]

    assert losses == pytest.approx([plain.sft_loss(first, rows).item()], abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["adapters [first]", "tuning LoRA --model.tuning.init_from first"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda weights: {key.replace("layers", "blocks"): one for key, one in weights.items()}, "the model lacks"),
        (lambda weights: {key: one for key, one in weights.items() if ".1." not in key}, "it lacks weights"),
        (lambda weights: {key: one[:1] for key, one in weights.items()}, "size mismatch"),
    ],
    ids=["nothing", "a part", "shapes"],
)
def test_an_adapter_that_does_not_fit_whole_is_refused_by_check(damage, reason, setting, llama, check):
    random_adapter(loaded(llama), "first")
    save_file({key: one.clone() for key, one in damage(load_file(FILE)).items()}, FILE)

    (problem,) = check(f"--model.pretrained {llama} --data.sources chats.jsonl --model.{setting}")["problems"]

    assert "first, made for" in problem and reason in problem


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 16}, "r is 16, but first has 4"),
        ({"use_dora": True}, "use_dora is True"),
        ({"peft_options": {"rank_pattern": {"q_proj": 2}}}, "peft_options has rank_pattern"),
        ({"target_modules": ["q_proj"]}, "target_modules chooses other layers"),
        ({"exclude_modules": ["q_proj"]}, "exclude_modules chooses other layers"),
        ({"modules_to_save": ["norm"]}, "modules_to_save chooses other layers"),
    ],
    ids=str,
)
def test_a_setting_that_the_adapter_contradicts_is_refused(settings, message, llama):
    random_adapter(loaded(llama), "first", r=4, target_modules=["q_proj", "v_proj"])
    LoRA(init_from="first", r=4, target_modules=".*[qv]_proj").apply(loaded(llama), [])

    with pytest.raises(UserError, match=message):
        LoRA(init_from="first", **settings).apply(loaded(llama), [])


def test_a_missing_folder_is_one_of_check_s_problems(llama, check):
    settings = "--model.tuning LoRA --model.tuning.init_from nowhere"

    (problem,) = check(f"--model.pretrained {llama} --data.sources chats.jsonl {settings}")["problems"]

    assert problem.startswith("LoRA's init_from: ") and "nowhere is not a folder with" in problem


def test_an_adapter_that_changes_its_base_is_refused(llama):
    adapted = random_adapter(loaded(llama), "first")
    adapted.save_pretrained("first", save_embedding_layers=True)
    LoRA(init_from="first").apply(loaded(llama), [])
    adapted.get_input_embeddings().weight.data += 1
    adapted.save_pretrained("first", save_embedding_layers=True)

    with pytest.raises(UserError, match=r"changes the base's model.embed_tokens.weight; list it under model.adapters"):
        LoRA(init_from="first").apply(loaded(llama), [])
    config = Path("first/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(UserError, match="changes its base, by pissa"):
        LoRA(init_from="first")
