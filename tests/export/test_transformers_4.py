"""Exports of bases in the old format, read by transformers 4.57. The test installs that release in a folder."""

import json
import os
import subprocess
import sys

import pytest

from tests.export import published
from tests.running import command

pytestmark = pytest.mark.exhaustive

RELEASE = ["transformers==4.57.6", "huggingface_hub==0.36.0", "tokenizers==0.22.1"]
READER = """
import json, sys, torch, transformers as t
turns = [{"role": "user", "content": "What <w0> colour is the sky? " * 4}, {"role": "assistant", "content": "Blue."}]
found = {}
for folder in sys.argv[1:]:
    ids = t.AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, return_dict=True)["input_ids"]
    model = t.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found[folder] = ids, model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
print(json.dumps([t.__version__[0], found]))
"""


def read_exports(folders, **variables):
    done = subprocess.run([sys.executable, "-c", READER, *folders], capture_output=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_both_releases_read_the_same_tokens_and_give_the_same_loss(rows):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "old", *RELEASE], check=True)
    changes = "--model.added_tokens ['<w0>'] --data.chat_template alpaca"
    changes += " --model.config_overrides '{rope_parameters: {rope_type: linear, factor: 2.0}}'"
    runs = {
        "smollm2": "--model.pretrained HuggingFaceTB/SmolLM2-135M-Instruct --model.tuning LoRA --export.dtype base",
        "llama3": f"--model.pretrained {published.saved('llama', 'llama')}",
        "qwen3": f"--model.pretrained {published.saved('qwen', 'qwen3')} --model.tuning LoRA",
        "changed": f"--model.pretrained qwen {changes}",
    }
    for name, arguments in runs.items():
        assert command(f"fit {arguments} --data.sources chats.jsonl --trainer.default_root_dir runs/{name}") == 0
    folders = [f"runs/{name}/model" for name in runs]

    old_release, old = read_exports(folders, PYTHONPATH="old")
    new_release, new = read_exports(folders)

    print({folder: (old[folder][1], new[folder][1]) for folder in folders})
    assert (old_release, new_release) == ("4", "5")
    for folder in folders:
        assert old[folder][0] == new[folder][0], folder
        assert old[folder][1] == pytest.approx(new[folder][1], abs=1e-5), folder
