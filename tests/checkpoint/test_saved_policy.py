"""What a checkpoint can do once its base model is gone."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_llm import SFTModule
from tests import plain, tiny
from tests.running import command, weights

pytestmark = pytest.mark.usefixtures("rows")

FIT = "fit --model.pretrained base --data.sources chats.jsonl --trainer.default_root_dir run"


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", "--model.added_tokens [a1,a2,a3,a4,a5,a6] --model.config_overrides '{rms_norm_eps: 0.1}'"),
        ("qwen3_moe", "--model.tuning Rotation --model.tuning.max_active_params 13000"),
    ],
)
def test_a_checkpoint_with_all_weights_is_enough(family, arguments):
    tiny.saved("base", family)
    assert command(f"{FIT} {arguments}") == 0
    shutil.rmtree("base")
    shutil.move("run/checkpoints/last.ckpt", "alone.ckpt")

    assert command("export alone.ckpt again/model") == 0

    torch.testing.assert_close(weights("again"), weights("run"), rtol=0, atol=0)
    expected = plain.logits(AutoModelForCausalLM.from_pretrained("run/model"))
    assert plain.logits(AutoModelForCausalLM.from_pretrained("again/model")).equal(expected)
    torch.testing.assert_close(plain.logits(SFTModule.load_from_checkpoint("alone.ckpt").model), expected)
    assert AutoTokenizer.from_pretrained("again/model").vocab == AutoTokenizer.from_pretrained("run/model").vocab
    assert "/tmp" not in Path("again/model/README.md").read_text()


def test_a_lora_checkpoint_says_that_it_lacks_the_base_s_weights(capsys):
    tiny.saved("base")
    assert command(f"{FIT} --model.tuning LoRA --export.model false") == 0
    shutil.rmtree("base")

    assert command("export run again") == 1

    assert "lacks the frozen weights of base" in capsys.readouterr().err


def test_a_released_checkpoint_needs_only_the_config_and_tokenizer_and_says_so(capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1-runs", ".", dirs_exist_ok=True)
    Path("llama/model.safetensors").unlink()
    assert command("export stopped/full first") == 0
    shutil.rmtree("llama")

    assert command("export stopped/full second") == 1

    assert "lacks the config and tokenizer of llama" in capsys.readouterr().err
