"""Default LoRA on each current family as it ships. With WRITE_DOCS=1, each case writes its row of docs/families.md."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from peft import PeftModel
from safetensors.torch import load_file

from lit_llm import LoRA, SFTData, SFTModule
from tests import families, plain
from tests.running import fit, rarely

PAGE = Path(__file__).parents[2] / "docs/families.md"
QUICK = ["Qwen3.5 MoE"]
IN_CI = ["Gemma 4 E2B, E4B", "Ministral 3", "gpt-oss", "Nemotron-H", "LFM2", "Llama 4", "DeepSeek-V4"]
TOWER = re.compile("vis|audio|image|projector|connector|cross_attn")


def case(family):
    if family in QUICK:
        return family
    return pytest.param(family, marks=pytest.mark.slow) if family in IN_CI else rarely(family)


def tensors(folder):
    return load_file(f"{folder}/model.safetensors")


def kinds_of(names):
    return {re.sub(r"experts\.\d+", "experts", name) for name in names}


@pytest.mark.parametrize("family", [case(family) for family in families.FAMILIES])
def test_default_lora_trains_and_exports_the_shipped_class(family, rows):
    shipped = families.shipped_class(family)
    base = families.saved("base", family)
    module = SFTModule(base, tuning=LoRA(), optimizer={"lr": 0.01}, schedule={"name": "constant"})

    losses = fit(module, SFTData("chats.jsonl"), max_epochs=2)["train/loss"]
    module.export("merged")
    module.export_adapter("adapter")

    with torch.no_grad():
        assert losses[0] == pytest.approx(plain.sft_loss(shipped.from_pretrained(base), rows).item(), abs=2e-5)
    assert losses[1] < losses[0] - 0.01

    before, after = tensors(base), tensors("merged")
    assert {name: one.shape for name, one in after.items()} == {name: one.shape for name, one in before.items()}
    assert json.loads(Path("merged/config.json").read_text())["architectures"] == [shipped.__name__]
    changed = [name for name in before if not after[name].equal(before[name])]
    assert not [name for name in changed if TOWER.search(name) or re.search(r"router|\.gate\.w", name)]
    experts = {name for name, one in before.items() if ".experts." in name and "bias" not in name and one.ndim > 1}
    assert kinds_of(experts) == kinds_of(experts & set(changed))  # no token may have been routed to some one expert

    adapted = PeftModel.from_pretrained(shipped.from_pretrained(base), "adapter", strict_adapter_check="error")
    torch.testing.assert_close(
        plain.logits(adapted), plain.logits(shipped.from_pretrained("merged")), rtol=0, atol=1e-4
    )
    assert all(one.any() for one in load_file("adapter/adapter_model.safetensors").values())

    path = "tree" if module.supports_trees else f"plain: {module.policy_forward.reason}"
    towers = ", ".join(dict.fromkeys(re.sub(r".*\.", "", name) for name in module.policy.towers))
    towers = re.sub(r"\d+", "cross-attention layers", towers)
    export = f"whole, with {towers}" if towers else "whole"
    assert_documented(family, f"| {family} | `{shipped.__name__}` | {path} | {module.policy.summary} | {export} |")


@pytest.mark.parametrize("family", [family if family in QUICK else rarely(family) for family in families.FAMILIES])
def test_check_foresees_the_path_and_forecasts_each_tree(family, rows, check):
    small = "--model.tuning LoRA --data.sources chats.jsonl --data.micro_batch_tokens 128 --trainer.max_steps 1"

    found = check(f"--gpu H100 --model.pretrained {families.saved('base', family)} {small}")

    assert found["ok"] and f"` | {found['path']}" in page()[1][family]
    needs_values = found["path"] == "plain" or family == "Phi-4 multimodal"  # its embeddings look for image tokens
    assert needs_values or 0 < found["mfu"] < 1


def assert_documented(family, row):
    if os.environ.get("WRITE_DOCS"):
        with FileLock(Path(tempfile.gettempdir(), "lit-llm-families.lock")):
            text, rows = page()
            PAGE.write_text(text + "".join(f"{line}\n" for _, line in sorted((rows | {family: row}).items())))
    assert page()[1].get(family) == row


def page():
    """The text up to the table's rows, and those rows by family."""
    text, rule, table = PAGE.read_text().rpartition("| --- |\n")
    return text + rule, {line.split(" | ")[0].removeprefix("| "): line for line in table.splitlines()}


def test_the_table_has_a_row_for_each_family_and_no_other():
    assert page()[1].keys() == families.FAMILIES.keys()
