import copy
import os
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_llm import LoRA, UserError
from lit_llm.export import exporting
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.options import ExportOptions
from tests import plain, tiny
from tests.export.runs import WIDE, reloaded_logits, train


@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_plain_transformers_gives_the_trained_logits(tuning, request, capsys):
    run = request.getfixturevalue(tuning)

    check = export_model(run.policy, "out", history=run.history)

    torch.testing.assert_close(reloaded_logits("out"), plain.logits(run.module.model), rtol=0, atol=1e-5)
    assert check.difference.rows == 2
    assert "out: Reloaded and compared with the trained model: on 2 rows" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_chosen_dtype_is_the_trained_weights_rounded_once(name, full):
    export_model(full.policy, "out", ExportOptions(dtype=name))

    saved = load_file("out/model.safetensors")
    dtype = getattr(torch, name)
    rounded = {key: weight.detach().to(dtype) for key, weight in full.module.model.named_parameters()}
    torch.testing.assert_close(saved, rounded, rtol=0, atol=0)  # with the tied head once
    assert AutoModelForCausalLM.from_pretrained("out").dtype == dtype


@pytest.mark.parametrize(("kind", "stored", "most"), [("int8", torch.int8, 0.05), ("int4", torch.uint8, 0.3)])
@pytest.mark.slow
def test_a_quantised_export_is_small_and_close_in_plain_transformers(kind, stored, most, lora):
    check = export_model(lora.policy, "out", ExportOptions(quantize=kind), lora.history)

    weight = load_file("out/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert (weight.dtype, weight.nbytes) == (stored, 64 * 128 * int(kind[3:]) // 8)
    expected = plain.logits(lora.module.model)
    assert (reloaded_logits("out") - expected).norm() / expected.norm() < most
    assert check.warning is None
    assert not [path for path in Path("out").iterdir() if path.is_dir()]


@pytest.mark.slow
def test_experts_that_stay_unquantised_are_told(capsys):
    run = train(tiny.saved("base", "qwen3_moe", **WIDE, moe_intermediate_size=64), settings={"max_steps": 1})

    export_model(run.policy, "out", ExportOptions(quantize="int8", compare=False))

    assert "of the weights outside the embeddings are quantised" in capsys.readouterr().err


def test_a_failure_to_quantise_keeps_the_whole_weights(full, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(exporting, "quantize", refuse)
    with pytest.raises(UserError, match="out is written, but quantising failed, so it holds the model in float32"):
        export_model(full.policy, "out", ExportOptions(quantize="int4", dtype="float32"))

    assert reloaded_logits("out").equal(plain.logits(full.module.model))
    assert "NF4" not in Path("out/README.md").read_text()


def test_peft_gives_the_trained_logits_from_the_adapter(lora):
    check = export_adapter(lora.policy, "out", history=lora.history)

    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(lora.policy.source.name), "out")
    assert plain.logits(adapted).equal(plain.logits(lora.module.model))
    assert check.difference.error == 0


def test_full_tuning_has_no_adapter_and_leaves_no_folder(full):
    with pytest.raises(UserError, match="has no adapter"):
        export_adapter(full.policy, "out")

    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("tuning", "export"), [("full", export_model), ("lora", export_model), ("lora", export_adapter)]
)
def test_an_export_leaves_the_policy_and_the_random_state_as_they_were(tuning, export, request):
    policy = request.getfixturevalue(tuning).policy
    model = policy.model.train()
    model.get_input_embeddings().eval()

    def state():
        flags = [one.training for one in model.modules()], [one.requires_grad for one in model.parameters()]
        return flags, model.config.to_dict(), model.generation_config.to_dict(), torch.get_rng_state().tolist()

    weights = copy.deepcopy(model.state_dict())
    before = state()

    export(policy, "out", ExportOptions(dtype="bfloat16"))

    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.slow
def test_added_tokens_survive_a_merge(tied):
    words = [f"<w{number}>" for number in range(6)]  # more than the model has spare rows for
    turns = [{"role": "user", "content": "".join(words[:3])}, {"role": "assistant", "content": "".join(words[3:])}]
    base = tiny.saved("base", tie_word_embeddings=tied)
    run = train(base, tiny.write("words.jsonl", [{"messages": turns}] * 8), tuning=LoRA(), added_tokens=words)

    export_model(run.policy, "out")
    export_adapter(run.policy, "adapter")

    ids = AutoTokenizer.from_pretrained("out").apply_chat_template(turns, return_tensors="pt")["input_ids"]
    assert [one for one in ids[0].tolist() if one >= 260] == list(range(260, 266))
    found = AutoModelForCausalLM.from_pretrained("out")(ids).logits
    torch.testing.assert_close(found, run.module.model.eval()(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_the_export_carries_the_template_and_stop_token_that_were_trained(llama):
    template = (
        "{% for m in messages %}{{ mood }} {{ m.role }}:{{ m.content }}<|system|>{% endfor %}"
        "{% if add_generation_prompt %}{{ mood }} assistant:{% endif %}"
    )
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    data = {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}
    run = train(llama, tiny.write("one.jsonl", [{"messages": turns}]), data=data, settings={"max_epochs": 25})

    export_model(run.policy, "out")

    tokenizer = AutoTokenizer.from_pretrained("out")
    model = AutoModelForCausalLM.from_pretrained("out")
    inputs = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_tensors="pt")
    said = tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])
    assert said == "calm user:hi<|system|>calm assistant:yo<|system|>"


@pytest.mark.slow
def test_a_bf16_base_with_fp32_modules_is_compared_as_it_was_trained():
    base = tiny.saved("base", tie_word_embeddings=False)
    run = train(base, tuning=LoRA(modules_to_save=["lm_head"]), settings={"precision": "bf16-mixed", "max_steps": 1})

    assert 0 < export_model(run.policy, "out").difference.error < 0.05
    assert export_adapter(run.policy, "adapter").difference.error == 0


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_files_get_the_umask(umask, mode, lora):
    before = os.umask(umask)
    try:
        export_model(lora.policy, "out/model", ExportOptions(compare=False))
        export_adapter(lora.policy, "out/adapter", ExportOptions(compare=False))
    finally:
        os.umask(before)

    assert {file.stat().st_mode & 0o777 for file in Path("out").glob("*/*")} == {mode}


def test_a_full_disk_keeps_the_earlier_export(full, monkeypatch):
    def fill(*_, **__):
        raise SafetensorError("No space left on device")

    export_model(full.policy, "out", ExportOptions(compare=False))
    monkeypatch.setattr("lit_llm.export.weights.save_file", fill)
    with pytest.raises(UserError, match=r"cannot write .*out: No space left"):
        export_model(full.policy, "out", ExportOptions(dtype="float16"), overwrite=True)

    assert reloaded_logits("out").equal(plain.logits(full.module.model))
    assert list(Path().iterdir()) == [Path("out")]


@pytest.mark.parametrize("export", [export_model, export_adapter])
def test_a_policy_can_add_files_of_its_own(export, lora, monkeypatch):
    monkeypatch.setattr(lora.policy, "save_extras", lambda place: (place / "extra").write_text("x"), raising=False)

    export(lora.policy, "out", ExportOptions(compare=False))

    assert Path("out/extra").read_text() == "x"


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}])
def test_a_policy_on_a_gpu_is_exported_and_stays_there(settings):
    run = train(tiny.saved("base", **WIDE), tuning=LoRA(), settings={"accelerator": "cuda", "devices": 1})
    run.module.cuda()

    checks = [export_model(run.policy, "out", ExportOptions(**settings)), export_adapter(run.policy, "adapter")]

    assert all(check.difference and not check.warning for check in checks)
    assert all(weight.is_cuda for weight in run.module.parameters())
