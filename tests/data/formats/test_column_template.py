"""Columns that are made from other columns."""

import json
from pathlib import Path

import pytest

from lit_llm import PreferenceData, UserError
from tests import plain, tiny
from tests.data.preparing import prepare, texts
from tests.running import command

TICKET = {"Subject": "Late {order}", "Message Text": "Where is it?", "Team": "shipping", "Count": 2}


def chat(prompt, answer):
    return f"<|user|>{prompt}<|end|>\n<|assistant|>{answer}<|end|>\n"


def prepared(rows, columns, **source):
    return prepare({"path": tiny.write("rows.jsonl", rows), "columns": columns, **source})


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("{Subject}: {Message Text}", "Late {order}: Where is it?"),
        ("{ subject }\n{message_text}{Subject}", "Late {order}\nWhere is it?Late {order}"),
        ('{"a": {"team": "{Team}", "n": {Count}}}', '{"a": {"team": "shipping", "n": 2}}'),
        ('{{"a": {{"n": {Count}}}}} {{Team}}', '{"a": {"n": 2}} {Team}'),
    ],
)
def test_a_template_is_filled_with_the_cells_as_they_are(template, filled):
    assert texts(prepared([TICKET], {"prompt": template, "completion": "Team"})) == [chat(filled, "shipping")]


def test_a_column_whose_name_has_braces_is_no_template():
    assert texts(prepared([{"{a}": "x", "a": "y", "answer": "z"}], {"prompt": "{a}"})) == [chat("x", "z")]


def test_the_columns_of_a_template_are_used_once_and_not_reported_as_unused(capsys):
    row = {"system": "S", "question": "Q", "answer": "A", "id": 1}

    assert texts(prepared([row], {"prompt": "{system}\n{question}"})) == [chat("S\nQ", "A")]
    assert 'prompt from "{system}\\n{question}", completion from "answer"; not using "id")' in capsys.readouterr().err
    assert texts(prepared([row | {"system": ""}], {"completion": "{question} {answer}"})) == [chat("Q", "Q A")]


def test_a_row_whose_cells_are_all_blank_is_dropped():
    rows = [{"a": "x", "b": None, "c": "y"}, {"a": "", "b": " ", "c": "y"}, {"a": "x", "b": "x", "c": ""}]
    columns = {"prompt": "{a}: {b}", "completion": "Team {c}"}

    assert prepared(rows, columns).row_counts.dropped == {"empty prompt": 1, "no answer": 1}
    assert texts(prepared(rows, columns, keep_empty_prompts=True)) == [chat("x: ", "Team y"), chat(":  ", "Team y")]


def test_pairs_take_templates():
    path = tiny.write("rows.jsonl", [{"a": "x", "b": "y", "chosen": "good", "rejected": "bad"}])

    pairs = PreferenceData({"path": path, "columns": {"prompt": "{a}+{b}"}}).prepare(plain.TOKENIZER)

    assert texts(pairs) == [chat("x+y", "good"), chat("x+y", "bad")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{Subjct}", r'rows.jsonl: columns: .* names "Subjct", which is no column; .* Did you mean \{Subject\}\?'),
        ("{} {Team}", r'names "", which is no column; the rows have "Subject", .* write \{\{ and \}\}'),
        ("{{Subject}}", "names no column; put one of .* between single braces"),
        ("{Count}", r'rows.jsonl, line 2: the row lacks "Count", which the template'),
        ("{Subject}", r'rows.jsonl, line 2: "Subject" holds \[1\], where text is needed'),
        ({"Subject": None}, "put a template in quotes"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, cause):
    with pytest.raises(UserError, match=cause):
        prepared([TICKET, {"Subject": [1], "Team": "x"}], {"prompt": template, "completion": "Team"})


def test_a_spreadsheet_needs_no_script_on_the_command_line(llama, capsys):
    Path("t.csv").write_text("Subject,Message,Team,Checked\nLate,Where?,shipping,yes\nSpam,Buy,none,\n")
    source = '{path: t.csv, include_if: Checked, columns: {prompt: "{Subject}: {Message}", completion: "{Team}"}}'
    options = f"--data.sources '{source}' --data.system_prompt 'Task: route it' --json"

    assert command(f"preview --model.pretrained {llama} {options}") == 0

    [sequence] = json.loads(capsys.readouterr().out)["sequences"]
    expected = "<|system|>Task: route it<|end|>\n" + chat("Late: Where?", "shipping")
    assert plain.TOKENIZER.decode(sequence["input_ids"]) == expected
