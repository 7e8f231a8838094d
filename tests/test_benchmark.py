"""The benchmark runs, and its races are fair. Speed is not tested: the model is tiny."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("trl"), reason="needs the benchmark extra")]

SCRIPT = Path(__file__).parents[1] / "scripts" / "benchmark.py"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RAISED_LOSS = """
import torch
logsigmoid = torch.nn.functional.logsigmoid
torch.nn.functional.logsigmoid = lambda margin: logsigmoid(margin) - 1
"""


@pytest.fixture(autouse=True)
def model_and_rows(own_folder_and_environment):
    """Each byte is a token, so a prompt of two characters takes 21 and an answer its length and one."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML).save_pretrained("tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=258, bos_token_id=256, eos_token_id=257, **sizes)).save_pretrained("tiny")
    questions = [str(number) for number in range(10, 50)]
    Path("rows.json").write_text(json.dumps([{"instruction": one, "output": "yes"} for one in questions]))
    Path("pairs.json").write_text(json.dumps([{"prompt": one, "chosen": "yes", "rejected": "no"} for one in questions]))


def benchmark(arguments):
    command = [sys.executable, SCRIPT, "--model", "tiny", "--results", "results.json", *arguments.split()]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def last_losses(workload):
    return [entry["figures"]["last_loss"] for entry in json.loads(Path("results.json").read_text())[workload].values()]


def test_a_race_is_on_the_same_tokens_and_may_be_run_one_contestant_at_a_time():
    benchmark("sft --data rows.json --contestants trl-best")
    table = benchmark("sft --data rows.json --contestants lit-llm")
    assert "| trl-best |" in table
    assert "The counts agree: 2 steps, 800 tokens, 128 target tokens." in table
    ours, theirs = last_losses("sft")
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.exhaustive
def test_distillation_is_raced_on_the_same_tokens_and_loss():
    shutil.copytree("tiny", "teacher")
    LlamaForCausalLM(LlamaConfig.from_pretrained("tiny", initializer_range=0.5)).save_pretrained("teacher")

    table = benchmark("distill --data rows.json --teacher teacher")

    assert "The counts agree: 2 steps, 400 tokens, 64 target tokens." in table
    ours, *theirs = last_losses("distill")
    assert ours > 0.1 and theirs == pytest.approx([ours, ours], rel=1e-3)


@pytest.mark.exhaustive
def test_a_baseline_runs_its_own_code_in_turns_with_the_present_code():
    """In a repository whose commit has a DPO loss 1 higher than its working tree's, run from that tree's root."""
    for folder in ("lit_llm", "scripts"):
        shutil.copytree(SCRIPT.parents[1] / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    package = Path("lit_llm/__init__.py")
    present = package.read_text()
    package.write_text(present + RAISED_LOSS)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in ("init", "add lit_llm", "commit -m earlier"):
        subprocess.run([*git, *arguments.split()], check=True, capture_output=True)
    package.write_text(present)

    arguments = "dpo --model tiny --pairs pairs.json --contestants lit-llm --baseline HEAD --repeats 2"
    command = [sys.executable, "scripts/benchmark.py", *arguments.split()]
    finished = subprocess.run(command, capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    assert re.findall(r"(\S+): dpo", finished.stderr) == ["lit-llm-baseline", "lit-llm", "lit-llm", "lit-llm-baseline"]
    losses = dict(re.findall(r"\| (HEAD|present) \|.* (\S+) \|\n", finished.stdout))
    assert float(losses["HEAD"]) == pytest.approx(float(losses["present"]) + 1, abs=1e-3)
    assert "the speed of HEAD, by the medians" in finished.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("workload", "counts"),
    [
        ("sft-system-prompt", "2 steps"),
        ("dpo", "2 steps, 784 tokens, 112 target tokens."),
        ("dpo-long-prompts", "2 steps, 784 tokens, 112 target tokens."),
        ("dpo-three-epochs", "6 steps, 2,352 tokens, 336 target tokens."),
        ("orpo", "2 steps, 784 tokens, 112 target tokens."),
        ("kto", "2 steps, 392 tokens, 56 target tokens."),
        ("preparation", "100 rows kept.\nA second start takes"),
    ],
)
def test_all_contestants_do_the_same_work(workload, counts):
    table = benchmark(f"{workload} --data rows.json --pairs pairs.json --preparation-rows 100")
    assert f"The counts agree: {counts}" in table
