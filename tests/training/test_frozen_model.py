"""The objective in the docs, which has a frozen second model and lives outside the package."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import lit_llm
from lit_llm import SFTData, UserError
from lit_llm.checkpoint.format import Checkpoint
from tests import plain, tiny
from tests.ranks import on_ranks
from tests.running import SGD, board, command, fit, rarely, weights
from tests.strategies import runs

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
(EXAMPLE,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "frozen_model" in block)
KL_WEIGHT = 0.5


@pytest.fixture
def mine(llama, rows, monkeypatch):
    """The example as a user's file, and an anchor that differs from the policy."""
    anchor = AutoModelForCausalLM.from_pretrained(llama)
    with torch.no_grad():
        for weight in anchor.parameters():
            weight.mul_(1.5)
    anchor.save_pretrained("anchor")
    tiny.tokenizer().save_pretrained("anchor")
    Path("anchored.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("anchored")
    del sys.modules["anchored"]


def line(llama, extra=""):
    return f"""--model anchored.AnchoredSFT --model.pretrained {llama} --model.anchor anchor {runs.SGD} {extra}
        --model.kl_weight {KL_WEIGHT} --data.sources chats.jsonl --data.global_batch_size 4 --data.shuffle false
        --trainer.accelerator cpu --trainer.default_root_dir run"""


def target_log_probs(model, rows):
    found = []
    for ids, labels in (plain.encode(row["messages"]) for row in rows):
        logits = model(input_ids=ids[None]).logits[0, :-1]
        found.append(-F.cross_entropy(logits, labels[1:], reduction="none")[labels[1:] != -100])
    return torch.cat(found)


def assert_trained_as_plain_transformers(llama, rows):
    model = AutoModelForCausalLM.from_pretrained(llama)
    anchor = AutoModelForCausalLM.from_pretrained("anchor").requires_grad_(False)

    def loss_of(model, rows):
        log_probs = target_log_probs(model, rows)
        log_ratio = target_log_probs(anchor, rows) - log_probs
        return (KL_WEIGHT * (log_ratio.exp() - log_ratio - 1) - log_probs).mean()

    losses, _ = plain.train(model, rows, 4, loss_of=loss_of)

    assert list(board("run")["train/loss"].values()) == pytest.approx(losses, abs=2e-5)
    assert min(board("run")["train/kl"].values()) > 1e-3
    for name, weight in weights("run").items():
        torch.testing.assert_close(weight, model.state_dict()[name], rtol=0, atol=1e-5)


def test_the_example_is_short_and_uses_public_names_alone():
    imports = [node for node in ast.walk(ast.parse(EXAMPLE)) if isinstance(node, ast.ImportFrom)]

    assert len(EXAMPLE.splitlines()) <= 60
    assert {node.module for node in imports} == {"typing", "lit_llm"}
    assert {alias.name for node in imports if node.module == "lit_llm" for alias in node.names} <= {*lit_llm.__all__}
    assert not re.search(r"\._[a-z]", EXAMPLE)


def test_it_trains_on_one_process_as_plain_transformers_would(mine, llama, rows):
    assert command(f"fit {line(llama)}") == 0

    assert_trained_as_plain_transformers(llama, rows)
    saved = Checkpoint.read("run/checkpoints/last.ckpt")
    assert saved.module_state.keys() == {f"model.{name}" for name in tiny.model().state_dict()}
    assert mine.AnchoredSFT.load_from_checkpoint("run/checkpoints/last.ckpt").kl_weight == KL_WEIGHT


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", rarely("ddp"), rarely("zero3"), rarely("tensor"), rarely("pipeline")])
def test_it_trains_alike_on_two_ranks(strategy, mine, llama, rows):
    is_model_parallel = strategy in ("tensor", "pipeline")
    flags = f"ModelParallel --trainer.strategy.{strategy} 2" if is_model_parallel else strategy

    on_ranks(2, f"fit {line(llama, f'--trainer.strategy {flags}')}")

    assert_trained_as_plain_transformers(llama, rows)


def test_check_counts_the_frozen_model_s_weights(mine, llama, check):
    alone = check(f"--model.pretrained {llama} --data.sources chats.jsonl")
    big = tiny.saved("big", hidden_size=512, intermediate_size=2048)
    gigabytes = 4 * AutoModelForCausalLM.from_pretrained(big).num_parameters() / 1e9

    found = check(line(llama).replace("anchor anchor", "anchor big"))

    assert found["memory_parts_gb"]["weights"] - alone["memory_parts_gb"]["weights"] == pytest.approx(
        gigabytes, abs=1e-3
    )


def test_a_frozen_model_with_another_vocabulary_is_refused(mine, llama):
    tiny.saved("small", vocab_size=100)

    with pytest.raises(UserError, match="the frozen model small has another vocabulary"):
        fit(mine.AnchoredSFT(llama, anchor="small"), SFTData("chats.jsonl"))


def test_the_frozen_model_is_unloaded_when_the_trainer_ends(mine, llama):
    module = mine.AnchoredSFT(llama, anchor="anchor", **SGD)

    fit(module, SFTData("chats.jsonl"))

    with pytest.raises(UserError, match="is loaded only while a Trainer runs"):
        module.anchor.score(None)
