"""Each test spoils an export on its way to the disk, and the check must see that."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_llm import LoRA, UserError
from lit_llm.export.comparison import ReferenceLogits
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.options import ExportOptions
from tests import tiny
from tests.counting import Allocated
from tests.export.runs import train

NORM = "model.norm.weight"


@pytest.fixture
def spoil(monkeypatch):
    return lambda run, change: monkeypatch.setattr(run.policy, "save_extras", change, raising=False)


def weights(change):
    def rewrite(place):
        (file,) = place.glob("*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        change(tensors)
        save_file(tensors, file, {"format": "pt"})

    return rewrite


def setting(name, **values):
    return lambda place: (place / name).write_text(json.dumps(json.loads((place / name).read_text()) | values))


def test_the_figures_are_those_of_plain_transformers(full):
    difference = export_model(full.policy, "out", ExportOptions(dtype="bfloat16"), full.history).difference

    with torch.no_grad():
        models = full.module.model.eval(), AutoModelForCausalLM.from_pretrained("out")
        trained, exported = (
            torch.cat([model(torch.tensor([row])).logits[0].float() for row in full.history.rows]) for model in models
        )
    divergence = F.kl_div(exported.log_softmax(-1), trained.log_softmax(-1), log_target=True, reduction="batchmean")
    assert difference.divergence == pytest.approx(divergence.item(), rel=1e-3)
    assert difference.agreement == pytest.approx((trained.argmax(-1) == exported.argmax(-1)).float().mean().item())
    assert difference.tokens == len(trained)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (weights(lambda tensors: tensors[NORM].mul_(1.001)), "differ by 1.0e-03, and float32 explains"),
        (weights(lambda tensors: tensors["model.embed_tokens.weight"][263].zero_()), "and float32 explains"),
        (weights(lambda tensors: tensors[NORM].fill_(torch.nan)), "its logits are not finite"),
        (weights(lambda tensors: tensors.pop(NORM)), f"lacks weights, such as {NORM}"),
        (lambda place: (place / "model.safetensors").write_bytes(b"cut"), "cannot load the model"),
        (setting("config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e3}), "float32 explains"),
        (setting("generation_config.json", eos_token_id=3), "lacks the stop token"),
        (lambda place: (place / "chat_template.jinja").unlink(), "chat template is another one"),
        (setting("tokenizer_config.json", pad_token="<new>"), "tokenizer has other tokens"),
    ],
)
def test_a_damaged_export_is_an_error_and_the_files_stay_with_a_card_that_says_so(change, message, full, spoil):
    spoil(full, change)

    with pytest.raises(UserError, match=f"out is written, but it is not the trained model: .*{message}"):
        export_model(full.policy, "out", history=full.history)

    assert Path("out/model.safetensors").exists()
    assert "**This is not the trained model:**" in Path("out/README.md").read_text()


def test_a_spoiled_adapter_is_an_error(lora, spoil):
    spoil(lora, setting("adapter_config.json", lora_alpha=15))

    with pytest.raises(UserError, match="float32 explains"):
        export_adapter(lora.policy, "out")


@pytest.mark.slow
def test_a_lost_merge_is_seen_even_where_rounding_would_hide_it(llama, monkeypatch):
    run = train(llama, tuning=LoRA(), optimizer={"lr": 5e-5})
    monkeypatch.setattr(LoRA, "merged", lambda _, model: copy.deepcopy(model).unload())

    with pytest.raises(UserError, match="merging changed the model"):
        export_model(run.policy, "out", ExportOptions(dtype="bfloat16"))


def test_a_model_beyond_the_range_of_float16_is_an_error():
    model = tiny.model()
    model.model.norm.weight.data *= 1e5
    run = train(model, tokenizer=tiny.tokenizer(), settings={"max_steps": 1})

    with pytest.raises(UserError, match=r"not finite.*try bfloat16"):
        export_model(run.policy, "out", ExportOptions(dtype="float16"))


def test_heavy_damage_from_quantising_is_a_warning(full, spoil, capsys):
    spoil(full, weights(lambda tensors: tensors[NORM].mul_(2)))

    export_model(full.policy, "out", ExportOptions(quantize="int4"))

    assert "Warning: the model takes quantising badly" in capsys.readouterr().err
    assert "takes quantising badly" in Path("out/README.md").read_text()


@pytest.mark.parametrize("export", [export_model, export_adapter])
def test_an_export_that_is_too_large_to_compare_says_so(export, lora, monkeypatch, capsys):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))

    assert export(lora.policy, "out").difference is None

    assert "Not compared with the trained model: it is too large" in capsys.readouterr().err
    assert "0.0001 GB are free" in Path("out/README.md").read_text()


# Torch copies a tensor to "cpu:0", as it does to a GPU.
OTHER_DEVICES = ["cpu:0", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", OTHER_DEVICES)
@torch.no_grad()
def test_a_model_on_the_cpu_computes_on_another_device_a_layer_at_a_time(device):
    model = tiny.model(num_hidden_layers=12, hidden_size=128, intermediate_size=512).eval()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    last = model.model.layers[-1].mlp.down_proj
    computed_from = []
    hook = last.register_forward_pre_hook(lambda layer, _: computed_from.append(layer.weight.data_ptr()))

    with Allocated() as allocated, hook:
        reference = ReferenceLogits(model, [[1, 2, 3]], torch.device(device))

    assert computed_from[0] not in addresses
    assert allocated.peak < sum(weight.nbytes for weight in model.parameters()) / 6
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    torch.testing.assert_close(reference.logits, model(torch.tensor([[1, 2, 3]])).logits[0])


@pytest.mark.parametrize("device", OTHER_DEVICES)
@pytest.mark.parametrize("export", [export_model, export_adapter])
def test_sound_exports_pass_on_another_device(export, device, lora):
    check = export(lora.policy, "out", ExportOptions(dtype="bfloat16"), device=torch.device(device))

    assert check.difference


def test_a_quantised_model_that_stays_on_the_cpu_says_so(full, capsys):
    check = export_model(full.policy, "out", ExportOptions(quantize="int8"), device=torch.device("cpu:0"))

    assert check.difference
    assert capsys.readouterr().err.count("runs a quantised model on the CPU") == 1


def test_an_adapter_whose_base_is_only_in_memory_says_so(capsys):
    run = train(tiny.model(), tokenizer=tiny.tokenizer(), tuning=LoRA(), settings={"max_steps": 1})

    export_adapter(run.policy, "out")

    assert "its base was built in memory" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str)
def test_sound_exports_of_every_family_pass(family, settings):
    run = train(tiny.saved("base", family), settings={"max_steps": 1})

    check = export_model(run.policy, "out", ExportOptions(**settings), run.history)

    assert check.difference
    assert not check.warning
