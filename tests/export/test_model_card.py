import copy
import os
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from lit_llm import LoRA
from lit_llm.checkpoint.history import Curve
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.markdown import folder_name, public
from lit_llm.export.options import ExportOptions
from lit_llm.export.plot import loss_plot
from tests import plain, tiny
from tests.export.runs import train

UNCHECKED = ExportOptions(compare=False)
SVG = "{http://www.w3.org/2000/svg}"


def parsed(folder="out"):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(ModelCard.load(f"{folder}/README.md").text)


def texts(tokens):
    """The cells, headings and paragraphs that are plain text throughout."""
    runs = [token.children for token in tokens if token.type == "inline"]
    return ["".join(one.content for one in run) for run in runs if all(one.type == "text" for one in run)]


def code(tokens, language):
    (block,) = [token.content for token in tokens if token.type == "fence" and token.info == language]
    return block


def test_the_card_has_the_data_settings_results_and_plot(lora):
    export_model(lora.policy, "out", ExportOptions(license="mit"), lora.history)

    tokens = parsed()
    cells = "|".join(texts(tokens))
    assert "chats.jsonl|train|messages|10|1|chats.jsonl|validation|messages|2|1" in cells
    assert f"val/loss|{lora.logged['val/loss'][3]:.4g}|3" in cells
    assert "Reloaded and compared" in cells
    settings = yaml.safe_load(code(tokens, "yaml"))
    assert settings["optimizer"]["lr"] == 0.01
    assert settings["tuning"]["init_args"]["dropout"] == 0.3
    assert "(loss.svg)" in Path("out/README.md").read_text()
    assert len(ElementTree.parse("out/loss.svg").findall(f"{SVG}polyline")) == 2
    assert ModelCard.load("out/README.md").data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "license": "mit",
        "tags": ["lit-llm", "sft", "lora"],
    }


def test_a_base_and_data_from_the_hub_are_in_the_metadata(full):
    policy = copy.copy(full.policy)
    policy.source = copy.copy(policy.source)
    policy.source.pretrained = "some-one/base_1"

    export_model(policy, "out", UNCHECKED, replace(full.history, hub_datasets=["some-one/chats"]))

    data = ModelCard.load("out/README.md").data
    assert (data.base_model, data.datasets) == ("some-one/base_1", ["some-one/chats"])


def test_without_a_history_the_card_says_only_what_is_known(full):
    export_model(full.policy, "out")

    assert re.findall("^## (.*)", Path("out/README.md").read_text(), re.M) == [
        "Use",
        "Serve",
        "Settings",
        "Export check",
    ]
    assert not Path("out/loss.svg").exists()


@pytest.mark.slow
def test_users_text_stays_text_and_no_path_or_token_shows(llama, tmp_path):
    name = "a|b\\|c <img src=x> [link](x) *bold* _it_ `code` ~~gone~~ &amp; $x$"
    secret = "hf_" + "abcDEF" * 6
    mood = f"\n```\n---\n# heading {tmp_path}/notes.txt {secret}"
    chats = tiny.write(tmp_path / "chats.jsonl", tiny.chats(2))
    data = {
        "val_sources": [chats, tiny.write(tmp_path / "more.jsonl", tiny.chats(2, seed=1))],
        "chat_template": "{{ mood[:1] }}" + tiny.TEMPLATE,
        "chat_template_kwargs": {"mood": mood},
    }
    run = train(llama, [{"path": chats, "name": f"{name}\n# two"}], data=data)

    export_model(run.policy, "out", UNCHECKED, run.history)

    tokens = parsed()
    assert f"{name} # two" in texts(tokens)
    assert "val/loss/2-more.jsonl" in texts(tokens)
    assert yaml.safe_load(code(tokens, "yaml"))["chat_template_kwargs"] == {
        "mood": "\n```\n---\n# heading notes.txt ***"
    }
    for file in ("README.md", "metrics.csv", "loss.svg"):
        assert not re.search(f"{secret}|{tmp_path.parent.name}", Path("out", file).read_text())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/a b/data/chats.jsonl", "chats.jsonl"),
        ("~/data/", "data"),
        ("../../data/*.jsonl", "*.jsonl"),
        ("C:\\Users\\me\\chats.csv", "chats.csv"),
        ("see /home/me/notes.txt now", "see notes.txt now"),
        *((same, same) for same in ("owner/name", "data/chats.jsonl", "</s>", "/no_think", "https://example.org/a/b")),
    ],
)
def test_only_paths_lose_their_folders(text, shown):
    assert public(text) == shown


@pytest.mark.parametrize(
    ("folder", "shown"),
    [
        ("runs/sft/adapter", "sft/adapter"),
        ("runs/dpo/adapter/earlier/1", "dpo/adapter/earlier/1"),
        ("private/my-adapter", "my-adapter"),
        ("someone/adapter", "adapter"),
        ("/model", "model"),
    ],
)
def test_a_folder_that_every_run_has_is_named_with_its_run_but_never_with_its_user(folder, shown, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("someone").absolute()))

    assert folder_name(folder) == shown


@pytest.mark.slow
def test_the_card_names_the_runs_that_its_base_and_an_earlier_adapter_come_from():
    base = tiny.saved("runs/first/model")
    export_adapter(train(base, tuning=LoRA()).policy, "runs/second/adapter", UNCHECKED)

    export_adapter(train(base, tuning=LoRA(), adapters="runs/second/adapter").policy, "out", UNCHECKED)

    tokens = parsed()
    assert "first/model, fine-tuned" in texts(tokens)
    assert yaml.safe_load(code(tokens, "yaml"))["adapters"] == ["second/adapter"]
    assert "from_pretrained('model')" in code(tokens, "python")


def test_a_card_hides_every_kind_of_credential_that_a_saved_config_does(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")

    assert public("https://me:word@host/a, hf_oauth_abc.def, 0123456789abcdef") == "https://host/a, ***, ***"


@pytest.mark.parametrize("export", [export_model, export_adapter])
@pytest.mark.slow
def test_the_code_in_the_card_loads_the_trained_model(export, llama):
    export_adapter(train(llama, tuning=LoRA()).policy, "first", UNCHECKED)
    run = train(llama, tuning=LoRA(), adapters="first", added_tokens=[f"<{number}>" for number in range(6)])
    export(run.policy, "out", history=run.history)
    program = code(parsed(), "python").replace(repr(Path(llama).name), repr(llama))
    names = {}

    os.chdir("out")
    exec(program.replace("max_new_tokens=64", "max_new_tokens=2"), names)

    torch.testing.assert_close(plain.logits(names["model"]), plain.logits(run.module.model), rtol=0, atol=1e-5)


def test_the_code_in_the_card_sends_the_system_prompt(llama, monkeypatch):
    text = "Say 'yes' or {no}.\n```"
    rows = tiny.write("rows.jsonl", [{"prompt": "q", "completion": "a"}])
    run = train(llama, rows, data={"system_prompt": text})
    export_model(run.policy, "out", UNCHECKED, run.history)
    usage = code(parsed(), "python")
    monkeypatch.chdir("out")
    names = {}

    exec(usage.replace("max_new_tokens=64", "max_new_tokens=1"), names)

    assert names["messages"][0] == {"role": "system", "content": text}


@pytest.mark.parametrize("means", [[2.5], [0.0, 0.0], [3.0, 3.0, 3.0], [11.2, 0.4, 1e-7], [0.69314, 0.69311]])
def test_each_point_of_the_plot_lies_where_the_axis_labels_say(means):
    steps = [1000 * number + 1 for number in range(len(means))]

    picture = ElementTree.fromstring(loss_plot({"train/loss": Curve(steps, means)}))

    labels = [(float(one.text), float(one.get("y"))) for one in picture.findall(f"{SVG}text[@dy]")]
    (low, bottom) = labels[0]
    (high, top) = labels[-1]
    heights = [(bottom - float(dot.get("cy"))) / (bottom - top) for dot in picture.findall(f"{SVG}circle")]
    assert [low + height * (high - low) for height in heights] == pytest.approx(means, abs=(high - low) / 1000)
    assert all(0 <= height <= 1 for height in heights)
