import json
import random
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from transformers import AutoConfig

from lit_llm import SFTData, SFTModule
from lit_llm.forecast.gpus import nominal_memory
from lit_llm.trainer_settings import TrainerSettings
from lit_llm.training import memory
from tests import tiny
from tests.running import CONFIGS, command

pytestmark = pytest.mark.usefixtures("rows")

# Its state takes 2.4 GB, and a token's activations about 0.2 MB.
SMALL = {"num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}


def shape_only(folder, family, **sizes):
    AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return f"--model.pretrained {folder} --model.random_init true"


def long_rows(count, tokens):
    """Prompts of a third of the tokens, which share no start."""
    draw = random.Random(0)

    def letters(length):
        return "".join(draw.choices("abcdefgh", k=length))

    lengths = [draw.randint(tokens * 9 // 10, tokens * 11 // 10) for _ in range(count)]
    rows = [{"prompt": letters(length // 3), "completion": letters(length - length // 3)} for length in lengths]
    return f"--data.sources {tiny.write('long.jsonl', rows)}"


def test_a_forecast_needs_no_weights_and_says_what_it_is(capsys):
    Path(tiny.saved("model"), "model.safetensors").unlink()

    assert command("check --gpu H100 --model.pretrained model --data.sources chats.jsonl") == 0

    printed = capsys.readouterr()
    assert all(words in printed.out for words in ("1 x H100 of 80.0 GB", "MFU", "a forecast", "the CPU's time"))
    assert "model has no weights" in printed.err


@pytest.mark.slow
def test_the_forecast_s_figures_agree_with_each_other_and_with_the_rates(check):
    model = shape_only("model", "llama", vocab_size=264, **SMALL)
    arguments = f"{model} {long_rows(32, 900)} --data.global_batch_size 16 --trainer.max_epochs 3"

    h100 = check(f"{arguments} --gpu H100")
    a100 = check(f"{arguments} --gpu A100")
    two = check(f"{arguments} --gpu H100 --trainer.devices 2")

    weights = 2 * (4 * 2048**2 + 3 * 2048 * 8192)
    assert h100["mfu"] * 989e12 * h100["seconds_per_step"] == pytest.approx(6 * weights * 16 * 900, rel=0.05)
    assert h100["hours"] * 3600 == pytest.approx(6 * h100["seconds_per_step"])
    assert h100["path"] == "tree" and h100["mfu"] < 800 / 989
    assert 3.35 / 2.039 < a100["seconds_per_step"] / h100["seconds_per_step"] < 989 / 312
    assert 0.5 < two["seconds_per_step"] / h100["seconds_per_step"] < 0.65


def test_the_hours_of_dpo_include_the_reference_pass(check, llama, pairs):
    arguments = f"--model DPOModule --data PreferenceData --model.pretrained {llama} --data.sources pairs.jsonl"

    found = check(f"{arguments} --gpu H100")

    assert 1.1 < found["hours"] * 3600 / (found["steps"] * found["seconds_per_step"]) < 1.5


def test_a_model_that_takes_the_plain_path_is_forecast_on_it_with_the_reason(capsys):
    assert (
        command(f"check --gpu A100 --json --model.pretrained {tiny.saved('m', 'bloom')} --data.sources chats.jsonl")
        == 0
    )

    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert found["path"] == "plain" and found["mfu"] > 0
    assert "takes the plain path" in printed.err


def test_a_deterministic_run_is_forecast_without_the_flash_kernel(llama, capsys):
    arguments = f"--model.pretrained {llama} --data.sources chats.jsonl --trainer.max_steps 1"

    assert command(f"check --gpu H100 {arguments} --trainer.deterministic true") == 0

    assert "block by block" in capsys.readouterr().err
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_dry_run_for_a_gpu_prints_the_precision_that_it_forecasts(llama, capsys):
    assert command(f"fit --dry-run --gpu H100 --model.pretrained {llama} --data.sources chats.jsonl") == 0

    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["trainer"]["precision"] == "bf16-mixed"
    assert "80.0 GB; bf16-mixed" in printed and "gpu" not in yaml.safe_load(printed)


def test_with_no_gpu_named_there_is_no_forecast_of_time(check, llama):
    found = check(f"--model.pretrained {llama} --data.sources chats.jsonl")

    assert [found[name] for name in ("path", "mfu", "seconds_per_step", "hours")] == ["tree", None, None, None]


def test_an_unknown_gpu_is_a_problem_and_fit_takes_none(check, llama, capsys):
    arguments = f"--model.pretrained {llama} --data.sources chats.jsonl"

    (problem,) = check(f"{arguments} --gpu H1000")["problems"]

    assert all(name in problem for name in ("H1000", "H100 (80 GB)", "H200", "A100", "L4"))
    assert command(f"fit {arguments} --gpu H100") == 1
    assert "--gpu is for `check`" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("--device-memory 5GB --data.micro_batch_tokens 16000", ["micro_batch_tokens", "fsdp", "LoRA", "Rotation"]),
        ("--device-memory 4.2GB", ["max_length", "LoRA"]),
    ],
)
def test_each_setting_that_is_named_makes_the_run_fit(settings, expected, check):
    model = shape_only("model", "llama", vocab_size=264, max_position_embeddings=4096, **SMALL)
    arguments = f"{model} {long_rows(16, 3600)} --data.global_batch_size 16 --data.max_length 4096 {settings}"

    found = check(arguments)

    assert "will not fit" in found["problems"][0]
    assert all(any(setting in flags for flags in found["fits_with"]) for setting in expected)
    assert all(flags in found["problems"][0] for flags in found["fits_with"])
    assert [flags for flags in found["fits_with"] if "will not fit" in str(check(f"{arguments} {flags}"))] == []


@pytest.mark.slow
def test_fit_sizes_its_micro_batches_as_check_does(check, monkeypatch):
    model = shape_only("model", "llama", vocab_size=264, **SMALL)
    found = check(f"{model} {long_rows(64, 900)} --data.global_batch_size 64 --device-memory 5GB")
    module = SFTModule("model", random_init=True)
    stock = L.Trainer(accelerator="cpu", precision="bf16-mixed", logger=False, limit_val_batches=0)
    stock.validate(module, datamodule=SFTData("long.jsonl", holdout=1))
    trainer_settings = replace(TrainerSettings.of(stock), device="cuda")
    placed = replace(module.runner.placed, forward=None)  # as in `check`, the kernels are to be those of a GPU

    monkeypatch.setattr(memory, "nominal_memory", lambda _: nominal_memory(5e9))

    assert 512 < memory.fitting_tokens(placed, trainer_settings) == found["micro_batch_tokens"] < 16384
    assert 4.4 < found["memory_gb"] <= 4.75


@pytest.mark.slow
@pytest.mark.parametrize(("tuning", "least_mfu"), [("Full", 0.50), ("LoRA", 0.44)])
def test_smollm3_s_default_step_on_an_h100(tuning, least_mfu, check):
    model = shape_only("smollm3", "smollm3", bos_token_id=None, pad_token_id=None, eos_token_id=256)

    found = check(f"{model} {long_rows(128, 900)} --data.global_batch_size 64 --model.tuning {tuning} --gpu H100")

    assert found["ok"] and found["memory_gb"] < 80
    assert found["mfu"] >= least_mfu


@pytest.mark.slow
def test_a_12b_model_fits_a_card_by_rotation_and_not_whole(check):
    sizes = {"num_hidden_layers": 36, "hidden_size": 5120, "num_attention_heads": 40, "intermediate_size": 20480}
    pythia = shape_only("pythia", "gpt_neox", vocab_size=50688, **sizes)
    arguments = f"{pythia} --data.sources chats.jsonl --data.holdout 2 --device-memory 80GB"

    whole, rotating = check(arguments), check(f"--config {CONFIGS}/rotation-pythia-12b.yaml {arguments}")

    state = sum(whole["memory_parts_gb"][part] for part in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(16 * 11.846, rel=0.001)
    assert "will not fit" in whole["problems"][0] and "LoRA or Rotation" in whole["problems"][0]
    assert rotating["ok"]
    assert check(f"{arguments} --trainer.strategy fsdp --trainer.devices 8")["ok"]


@pytest.mark.slow
def test_the_qwen_recipe_fits_its_h100s(check, pairs):
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
    qwen = shape_only("qwen", "qwen3_moe", vocab_size=151936, **sizes)
    tiny.write(
        "long.jsonl", [{"question": "q" * 50, "chosen": f"{n}" * 5000, "rejected": "b" * 5000} for n in range(64)]
    )

    found = check(
        f"--config {CONFIGS}/dpo-qwen3-30b-a3b.yaml {qwen} --data.sources long.jsonl"
        " --data.holdout 1 --data.test_holdout 1 --device-memory 80GB"
    )

    assert found["ok"] and 30.5 * 16 / 16 < found["memory_gb"] < 80


def exhaust_the_cpu():
    torch.empty(2**50)


def exhaust_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.\n" * 30)


@pytest.mark.slow
@pytest.mark.parametrize("fail", [exhaust_the_cpu, exhaust_a_gpu])
def test_running_out_of_memory_names_the_settings_and_leaves_the_checkpoint_whole(fail, llama, monkeypatch, capsys):
    arguments = f"fit --model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 2"
    arguments += " --checkpoint.every_n_steps 2"
    assert command(f"{arguments} --trainer.default_root_dir whole") == 0
    measure = SFTModule.measure
    capsys.readouterr()

    with monkeypatch.context() as patch:
        patch.setattr(
            SFTModule, "measure", lambda self, batch: fail() if self.global_step == 3 else measure(self, batch)
        )
        assert command(f"{arguments} --trainer.default_root_dir run") == 1

    message = capsys.readouterr().err.partition("Error: ")[2]
    assert all(word in message for word in ("out of memory", "gradient_checkpointing", "micro_batch_tokens", "LoRA"))
    assert len(message.splitlines()) < 10
    assert command(f"{arguments} --trainer.default_root_dir run --ckpt_path last") == 0
    assert Path("run/model/model.safetensors").read_bytes() == Path("whole/model/model.safetensors").read_bytes()
