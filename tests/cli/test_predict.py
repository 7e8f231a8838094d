import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lit_llm.inference.batching import BatchGenerator
from lit_llm.inference.chat import Prompter
from lit_llm.inference.prompt_rows import PromptReader, read_rows
from tests import routing, tiny
from tests.routing import TICKETS, chat_of, plain_answers, write_csv
from tests.running import command

UNANSWERED = [{name: ticket[name] for name in ("Id", "Subject", "Message")} for ticket in TICKETS[:7]]


def written(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture
def prompts(monkeypatch):
    """The texts that reach the model."""
    seen = []
    generate = BatchGenerator._generate

    def watched(generator, batch):
        seen.extend(map(generator.tokenizer.decode, batch))
        return generate(generator, batch)

    monkeypatch.setattr(BatchGenerator, "_generate", watched)
    return seen


@pytest.mark.parametrize(("model", "rows"), [(".", UNANSWERED), ("model", TICKETS[:7])])
def test_a_run_answers_each_row_with_its_own_system_prompt_and_columns(model, rows, routed, prompts):
    assert command(f"predict {routed / model} {write_csv('new.csv', rows)} out.jsonl --batch_size 3") == 0

    answers = plain_answers(routed / "model", map(chat_of, rows), 256)
    assert written() == [row | {"prediction": answer} for row, answer in zip(rows, answers, strict=True)]
    assert prompts[0] == "<|system|>Route it.<|end|>\n<|user|>no 0: paid<|end|>\n<|assistant|>"


@pytest.mark.slow
def test_an_adapter_answers_on_its_base_and_a_system_prompt_outlives_its_file(llama, tmp_path):
    Path("system.txt").write_text("Be brief.\n")
    lora = "--model.tuning LoRA --export.model false --data.system_prompt system.txt --trainer.max_epochs 1"
    assert command(f"{routing.write_config(tmp_path, llama)} {lora} --trainer.default_root_dir run") == 0
    Path("system.txt").unlink()
    shutil.copytree("run/adapter", "moved")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), "moved")
    expected = plain_answers(adapted, [chat_of(row, "Be brief.") for row in UNANSWERED], 5)
    rows = f"{write_csv('new.csv', UNANSWERED)} out.jsonl --max_new_tokens 5"

    for model in ("run", "moved --system 'Be brief.' --prompt '{Subject}: {Message}'"):
        assert command(f"predict {model} {rows}") == 0
        assert [row["prediction"] for row in written()] == expected


def test_generate_takes_the_run_s_system_prompt(routed, capsys):
    seen = []

    def look(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            seen.append(tiny.tokenizer().decode(inputs[0][0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        for flags in ("", "--system Other.", "--system ''"):
            assert command(f"generate {routed} hi --max_new_tokens 1 {flags}") == 0

    openings = ["<|system|>Route it.<|end|>\n", "<|system|>Other.<|end|>\n", ""]
    assert seen == [f"{opening}<|user|>hi<|end|>\n<|assistant|>" for opening in openings]


ASKED = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    ("row", "flags", "prompt"),
    [
        ({"question": "hi", "answer": "secret"}, "", "<|user|>hi"),
        ({"prompt": "<|user|>hi<|end|>\n<|assistant|>"}, "", "<|user|>hi"),
        ({"anything": "hi"}, "", "<|user|>hi"),
        ({"instruction": "say", "input": "hi"}, "", "<|user|>say\n\nhi"),
        ({"prompt": "hi", "chosen": "secret", "rejected": "secret"}, "", "<|user|>hi"),
        ({"prompt": "hi", "system": "Own."}, "--system Other.", "<|system|>Own.<|end|>\n<|user|>hi"),
        ({"messages": [ASKED]}, "--system Be.", "<|system|>Be.<|end|>\n<|user|>hi"),
        ({"messages": [ASKED, {"role": "assistant", "content": "secret"}]}, "", "<|user|>hi"),
        ({"conversations": [{"from": "human", "value": "hi"}]}, "", "<|user|>hi"),
        ({"source": "un=", "target": "secret"}, "--format text", None),
    ],
)
def test_the_prompt_is_found_in_each_layout_and_the_answer_stays_hidden(row, flags, prompt, llama, prompts):
    assert command(f"predict {llama} {tiny.write('in.jsonl', [row])} out.jsonl --max_new_tokens 1 {flags}") == 0

    assert prompts == [f"{prompt}<|end|>\n<|assistant|>" if prompt else "un="]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Subject": "hi", "System": "secret"}, {"prompt": "Subject", "completion": "System"}),
        ({"Question": "hi", "Context": "secret"}, {"output": "Context"}),
        ({"Question": "hi", "Context": "not trained on", "Team": "secret"}, {"completion": "Team"}),
        ({"Text": "hi"}, {"prompt": "{Text}", "completion": "Text"}),
    ],
)
def test_a_run_s_prompt_holds_neither_its_answer_nor_a_column_that_training_left_out(row, columns):
    tokenizer = tiny.tokenizer()
    rows = read_rows({"path": write_csv("in.csv", [row])})

    reader = PromptReader.of(rows, [{"columns": columns}], Prompter(tokenizer, "chat", None, None), None)

    assert tokenizer.decode(reader.ids(row)) == "<|user|>hi<|end|>\n<|assistant|>"


def test_a_template_over_blank_cells_is_an_empty_prompt(routed, capsys):
    rows = write_csv("new.csv", [UNANSWERED[0] | {"Subject": "", "Message": " "}, UNANSWERED[1] | {"Message": ""}])

    assert command(f"predict {routed} {rows} out.jsonl") == 0

    assert [row["prediction"] is None for row in written()] == [True, False]
    assert "line 2: the prompt is empty" in capsys.readouterr().err


def test_an_interrupted_file_keeps_its_rows_and_the_same_command_goes_on(routed, prompts, monkeypatch, capsys):
    line = f"predict {routed} {write_csv('new.csv', UNANSWERED)} out.jsonl --batch_size 2"
    assert command(line) == 0
    whole = written()
    generate = BatchGenerator._generate

    def interrupted(generator, batch):
        if len(prompts) == 4:
            raise KeyboardInterrupt
        return generate(generator, batch)

    prompts.clear()
    with monkeypatch.context() as patch:
        patch.setattr(BatchGenerator, "_generate", interrupted)
        assert command(line) == 130
    assert written() == whole[:4]
    assert "repeat the command" in capsys.readouterr().err

    assert command(line) == 0
    assert written() == whole
    assert len(prompts) == len(UNANSWERED)
    assert not list(Path().glob(".out*"))


def test_answers_that_were_made_with_other_settings_are_not_taken_over(routed, prompts):
    Path(".out.jsonl.journal").write_text('another key\n[0, "stale", true]\n')

    assert command(f"predict {routed} {write_csv('new.csv', UNANSWERED)} out.jsonl") == 0

    assert len(prompts) == len(UNANSWERED)


def test_a_formula_stays_text_in_a_csv(llama):
    row = {"prompt": "=1+1", "@note": "+cmd|x", "amount": "-4.5", "tags": ["é"], "text": 'a,"b"\nc'}

    assert command(f"predict {llama} {tiny.write('in.jsonl', [row])} out.csv --max_new_tokens 1") == 0

    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, cells = csv.reader(file)
    assert header == ["prompt", "'@note", "amount", "tags", "text", "prediction"]
    assert cells[:-1] == ["'=1+1", "'+cmd|x", "-4.5", '["é"]', 'a,"b"\nc']


def test_a_row_that_cannot_be_answered_keeps_its_place_and_is_named(llama, capsys):
    rows = tiny.write("in.jsonl", [{"prompt": " "}, {"prompt": "hi"}, {"prompt": "x" * 600}])

    assert command(f"predict {llama} {rows} out.jsonl --max_new_tokens 2") == 0

    assert [row["prediction"] is None for row in written()] == [True, False, True]
    err = capsys.readouterr().err
    assert "1 of 1 answer did not stop" in err
    assert "line 1: the prompt is empty" in err
    assert "line 3: the prompt has 604 tokens" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{run} new.csv ./new.csv", "is also the input"),
        ("{run} '*.csv' new.csv", "is also the input"),
        ("{run} new.csv {run}/../tickets.csv", "holds the data of"),
        ("{run} new.csv out.txt", "must end in .jsonl or .csv"),
        ("{run} other.jsonl out.csv", 'names "Subject", which is no column; the rows have "a", "b".'),
        ("{run}/../tickets.yaml new.csv out.csv", "is not a model's folder"),
        ("{base} other.jsonl out.csv", "name the prompt's column with --prompt"),
        ("{base} broken.jsonl out.csv", "broken.jsonl, line 2"),
        ("{run} new.csv out.csv --batch_size 0", "--batch_size must be at least 1"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, message, routed, llama, capsys):
    before = Path(write_csv("new.csv", UNANSWERED)).read_bytes()
    tiny.write("other.jsonl", [{"a": "x", "b": "y"}])
    Path("broken.jsonl").write_text('{"prompt": "a"}\n{"prompt\n{"prompt": "b"}\n')

    assert command(f"predict {arguments.format(run=routed, base=llama)}") == 1

    assert message in capsys.readouterr().err
    assert Path("new.csv").read_bytes() == before
    assert not list(Path().glob("out.*"))
