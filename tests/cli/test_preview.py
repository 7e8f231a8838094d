import json
from pathlib import Path

import pytest
from rich.console import Console

from tests import plain, tiny
from tests.running import command

GREETING = {"prompt": "Hi", "completion": "Hello"}


@pytest.fixture
def preview(llama, capsys):
    def run(sources, options=""):
        assert command(f"preview --model.pretrained {llama} --data.sources {sources} {options}") == 0
        return capsys.readouterr().out

    return run


def test_json_is_one_line_for_each_kept_example_in_file_order_and_nothing_else(preview, rows):
    tiny.write("more.jsonl", [{"messages": rows[0]["messages"][:1]}, rows[0]])
    places = [("chats.jsonl", number, row) for number, row in enumerate(rows)] + [("more.jsonl", 1, rows[0])]
    expected = []
    for source, number, row in places:
        ids, labels = plain.encode(row["messages"])
        sequence = {"input_ids": ids.tolist(), "scored": (labels != -100).int().tolist()}
        expected.append({"source": source, "row": number, "sequences": [sequence]})

    printed = preview("[chats.jsonl,more.jsonl]", "--json --data.holdout 3")

    assert printed.splitlines() == [json.dumps(one) for one in expected]
    assert not Path("runs").exists()


def test_an_example_is_shown_with_its_place_and_its_target_text_in_brackets(preview):
    Path("a.jsonl").write_text("\n" + json.dumps({"prompt": "[red]é\x1b[2J", "completion": "naïve 🙂"}))

    assert preview("a.jsonl").splitlines()[:3] == [
        "── a.jsonl, line 2 (train): 28 tokens, 12 targets",
        "<|user|>[red]é\\x1b[2J<|end|>",
        "<|assistant|>⟦naïve 🙂<|end|>⟧",
    ]


def test_a_terminal_gets_colour_instead_of_brackets(preview, monkeypatch):
    monkeypatch.setattr(
        "lit_llm.cli.preview.out", Console(force_terminal=True, color_system="standard", no_color=False)
    )

    printed = preview(tiny.write("a.jsonl", [GREETING]))

    assert "\x1b[1;32mHello<|end|>\x1b[0m" in printed and "⟦" not in printed


def test_a_few_examples_of_each_source_are_shown_unless_a_limit_is_given(preview, rows):
    def places(printed):
        return [line[3:].partition(":")[0] for line in printed.splitlines() if line.startswith("── ")]

    validation = f"--data.val_sources {tiny.write('a.jsonl', [GREETING])}"
    few = preview("chats.jsonl", validation)
    limited = preview("chats.jsonl", f"{validation} --limit 5")

    assert places(few) == [*(f"chats.jsonl, line {line} (train)" for line in (1, 2, 3)), "a.jsonl, line 1 (validation)"]
    assert len(places(limited)) == 5 and "5 of 11 examples; --limit N shows more." in limited


def test_dropped_rows_are_shown_with_their_reasons_even_if_none_is_kept(preview):
    tiny.write("a.jsonl", [GREETING | {"completion": ""}, GREETING | {"prompt": "Hi" * 20}, GREETING | {"prompt": {}}])
    arguments = "'{path: a.jsonl, skip_bad_rows: true}'", "--data.max_length 20 --data.overflow drop --dropped"

    first, second, third, total = preview(*arguments).splitlines()
    objects = [json.loads(line) for line in preview(arguments[0], f"{arguments[1]} --json").splitlines()]

    assert (first, second) == ("a.jsonl, line 1: no answer", "a.jsonl, line 2: too long")
    assert third.startswith("a.jsonl, line 3: bad row (") and total == "3 of 3 dropped rows."
    assert [(one["row"], one["dropped"]) for one in objects] == list(enumerate(["no answer", "too long", "bad row"]))


def test_preview_needs_no_weights(capsys):
    Path(tiny.saved("model"), "model.safetensors").unlink()

    assert command(f"preview --model.pretrained model --data.sources {tiny.write('a.jsonl', [GREETING])}") == 0
    assert "⟦Hello<|end|>⟧" in capsys.readouterr().out
