"""Each reference recipe runs as it is shipped, with only its model, data and sizes replaced."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import families, plain, tiny, video
from tests.ranks import on_ranks
from tests.running import CONFIGS, board, command, rarely


def recipe(*names):
    return "fit " + " ".join(f"--config {CONFIGS}/{name}.yaml" for name in names) + " --trainer.default_root_dir run"


def test_rotation_on_a_small_pythia(capsys):
    rows = [{"source": f"why {number}?", "target": f" because {number}"} for number in range(20)]
    small = "--model.tuning.max_active_params 9000 --model.tuning.every_n_steps 1 --data.holdout 4"
    small += " --data.global_batch_size 4 --trainer.log_every_n_steps 1 --validation.max_new_tokens 4"

    assert (
        command(
            f"{recipe('rotation-pythia-12b')} --model.pretrained {tiny.saved('model', 'gpt_neox')}"
            f" --data.sources {tiny.write('rows.jsonl', rows)} {small}"
        )
        == 0
    )

    curves = board("run")
    assert curves["rotation/coverage"][12] == 1 and max(curves["rotation/active_params"].values()) <= 9000
    assert list(curves["train/lr"].values()) == pytest.approx([2e-4] * 12)
    assert "> What keeps the Moon in its orbit?" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orpo", "kto"])
def test_the_orpo_and_kto_quickstarts_lower_the_loss_on_held_out_rows(name):
    small = f"--model.pretrained {tiny.saved('model')} --model.optimizer.lr 0.01"

    assert command(f"{recipe(f'quickstart-{name}')} {small}") == 0

    losses = board("run")["val/loss"]
    assert losses[6] < losses[0] - 0.01
    assert f"- {name}\n" in Path("run/model/README.md").read_text()


@pytest.mark.slow
def test_the_dpo_quickstart_raises_the_margin_on_held_out_pairs():
    assert (
        command(f"{recipe('quickstart-dpo')} --model.pretrained {tiny.saved('model')} --model.optimizer.lr 0.003") == 0
    )

    margins = board("run")["val/reward_margin"]
    assert margins[0] == 0 < margins[6]


@pytest.mark.slow
def test_the_distillation_quickstart_lowers_the_divergence_on_held_out_rows():
    models = f"--model.pretrained {tiny.saved('student')} --model.teacher {tiny.saved('teacher', seed=1)}"

    assert command(f"{recipe('quickstart-distill')} {models}") == 0

    divergences = board("run")["val/divergence"]
    assert divergences[10] < divergences[5] < divergences[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [rarely("qwen3.5-9b", "Qwen3.5"), rarely("gemma4-e4b", "Gemma 4 E2B, E4B"), ("gpt-oss-20b", "gpt-oss")],
)
def test_lora_in_bf16_on_a_small_model_of_each_current_family(name, family, rows):
    small = "--data.sources chats.jsonl --data.holdout 2 --data.max_length 512 --trainer.accelerator cpu"

    assert command(f"{recipe(f'{name}-h100')} --model.pretrained {families.saved('model', family)} {small}") == 0

    exported = load_file("run/model/model.safetensors")
    assert exported.keys() == load_file("model/model.safetensors").keys()
    assert {one.dtype for name, one in exported.items() if "proj.weight" in name} == {torch.bfloat16}


@pytest.fixture
def smollm3(monkeypatch, tmp_path):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    rows = [
        {"prompt": f"Combien font {n} et 1 ?", "accepted_completion": f"{n + 1}.", "bad_entry": False}
        for n in range(12)
    ]
    source = json.dumps(
        {"path": tiny.write("rows.jsonl", rows), "columns": {"completion": "accepted_completion"}, "sample": 10}
    )
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    small = " ".join(f"--model.config_overrides.{name} {size}" for name, size in sizes.items())
    return f"""--model.random_init true {small} --data.sources '[{source}]'
        --data.global_batch_size 4 --trainer.accelerator cpu --tracking.offline true --tracking.artifacts false"""


@pytest.mark.slow
def test_smollm3_with_its_real_tokenizer_and_template(smollm3):
    assert command(f"{recipe('smollm3-h100')} {smollm3}") == 0

    assert board("run")["train/lr"] == pytest.approx({2: 8e-6 * 2 / 50})
    assert Path("run/checkpoints/best.ckpt").exists()
    prompt = AutoTokenizer.from_pretrained("run/model").apply_chat_template(
        [{"role": "user", "content": "?"}], tokenize=False
    )
    assert "/no_think" in prompt


@pytest.mark.slow
def test_its_long_context_overlay(smollm3):
    on_ranks(2, f"{recipe('smollm3-h100', 'smollm3-long-context')} {smollm3} --trainer.strategy.context 2")

    config = json.loads(Path("run/model/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_scaling"]["rope_type"]) == (131072, "yarn")  # as published


@pytest.mark.slow
def test_qlora_on_a_small_llama_on_two_ranks(llama, rows):
    small = "--data.sources chats.jsonl --data.holdout 2 --data.global_batch_size 4 --trainer.accelerator cpu"

    on_ranks(2, f"{recipe('qlora-llama-70b')} --model.pretrained {llama} {small}")

    adapter = load_file("run/adapter/adapter_model.safetensors")
    assert len(adapter) == 28 and all(weight.any() for weight in adapter.values())
    assert not Path("run/model").exists()


@pytest.mark.slow
def test_dpo_on_a_small_qwen_with_orca_rows():
    rows = [{"system": tiny.SYSTEM, "question": f"why {n}?", "chosen": "the sky", "rejected": "no"} for n in range(10)]
    small = "--trainer.num_nodes 1 --trainer.strategy.pipeline 2 --data.global_batch_size 4 --trainer.accelerator cpu"

    on_ranks(
        4,
        f"{recipe('dpo-qwen3-30b-a3b')} --model.pretrained {tiny.saved('model', 'qwen3_moe')}"
        f" --data.sources {tiny.write('orca.jsonl', rows)} {small}",
    )

    curves = board("run")
    assert curves["train/loss"][1] == pytest.approx(math.log(2) + 0.001 * curves["train/router_loss"][1], abs=1e-6)
    assert {one.dtype for one in load_file("run/model/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.slow
def test_video_dpo_on_three_stacked_adapters_in_the_original_s_layout(llama):
    video.write_files()
    for source, place in (
        ("projector.bin", "checkpoints/stage1/mm_projector.bin"),
        ("chains.json", "data/mdpo-train.json"),
        ("clips.pth", "data/clipvitl14.pth"),
    ):
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, place)
    stacked, newer = AutoModelForCausalLM.from_pretrained(llama), video.projector_weights("base_model.model.model.")
    for stage in (2, 3, 4):
        adapted = get_peft_model(stacked, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
        adapted.save_pretrained(f"checkpoints/stage{stage}", safe_serialization=False)
        torch.save(newer if stage == 3 else {}, f"checkpoints/stage{stage}/non_lora_trainables.bin")
        stacked = adapted.merge_and_unload()

    on_ranks(
        2,
        f"{recipe('mdpo-video-vicuna-7b')} --model.pretrained {llama} --trainer.max_steps 2 --trainer.accelerator cpu",
    )

    assert board("run")["train/loss"][1] == pytest.approx(math.log(2), abs=1e-6)
    exported = load_file("run/model/projector.safetensors")["mm_projector.weight"]
    torch.testing.assert_close(exported, newer["base_model.model.model.mm_projector.weight"], rtol=2**-8, atol=0)
    torch.testing.assert_close(
        plain.logits(AutoModelForCausalLM.from_pretrained("run/model")), plain.logits(stacked), rtol=0, atol=0.1
    )
