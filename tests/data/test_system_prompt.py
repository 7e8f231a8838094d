from pathlib import Path

import pytest

from lit_llm import PreferenceData, SFTData, UserError
from lit_llm.cli.parsing import CommandLine
from tests import tiny
from tests.data.preparing import prepare, texts, written
from tests.plain import TOKENIZER

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "q"}
ANSWER = {"role": "assistant", "content": "a"}


def test_it_gives_the_tokens_and_mask_of_rows_that_spell_it_out():
    parts = [{"type": "text", "text": "no ", "train": False}, {"type": "text", "text": "yes"}]
    messages = [QUESTION, ANSWER | {"weight": 0}, QUESTION, ANSWER | {"content": parts}]

    given = prepare(tiny.write("a.jsonl", [{"messages": messages}]), system_prompt="Be brief.")

    spelled = prepare(tiny.write("b.jsonl", [{"messages": [SYSTEM, *messages]}]))
    assert given.splits["train"].fingerprint == spelled.splits["train"].fingerprint
    [tokens] = given.splits["train"][0].sequences
    assert TOKENIZER.decode(tokens.ids[tokens.loss_mask]) == "yes<|end|>"


def test_both_sides_of_a_pair_get_it():
    path = tiny.write("pairs.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}])

    sides = texts(PreferenceData(path, system_prompt="S").prepare(TOKENIZER))

    assert sides == [f"<|system|>S<|end|>\n<|user|>q<|end|>\n<|assistant|>{answer}<|end|>\n" for answer in "ab"]


def test_rows_that_do_not_get_it_are_counted(capsys):
    chats = written("chats.jsonl", range(3), system=lambda number: "Own." if number else "")
    bare = tiny.write("bare.jsonl", [{"input": "x", "output": "y"}])

    prepared = prepare([chats, bare], system_prompt="Given.")

    assert [text.partition("<|end|>")[0] for text in texts(prepared)] == [
        "<|system|>Given.",
        "<|system|>Own.",
        "<|system|>Own.",
        "xy",
    ]
    said = capsys.readouterr().err
    assert "chats.jsonl, 2 rows: system_prompt is not used, since the row has a system message" in said
    assert "bare.jsonl, 1 row: system_prompt is not used, since the row is no chat" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_and_an_edit_to_it_reaches_the_tokens(encoding):
    path = written("rows.jsonl", [1])

    for word in ("café", "tea"):
        Path("prompt.txt").write_bytes(f"One {word}.\r\nTwo.\r\n".encode(encoding))
        assert texts(prepare(path, system_prompt="prompt.txt"))[0].startswith(f"<|system|>One {word}.\nTwo.<|end|>")


@pytest.mark.parametrize("text", ["/no_think", "Write it to out.txt", "yes/no", "~nobody", "long " * 2000])
def test_text_that_resembles_a_path_is_text(text):
    assert SFTData("rows.jsonl", system_prompt=text).system_prompt == text


@pytest.mark.parametrize("text", ["One of: a, b", "- Be brief 🙂\n- Be kind", "# Role", '{"team": 1}'])
def test_text_that_resembles_yaml_stays_text_on_the_command_line(text, llama):
    arguments = [f"--model.pretrained={llama}", "--data.sources=rows.jsonl", "--data.system_prompt", text]

    cli = CommandLine("fit", arguments)

    assert cli.datamodule.system_prompt == cli.as_given()["data"]["init_args"]["system_prompt"] == text


def test_null_on_the_command_line_removes_it(llama):
    arguments = [f"--model.pretrained={llama}", "--data.sources=rows.jsonl", "--data.system_prompt=Be brief."]

    assert CommandLine("fit", [*arguments, "--data.system_prompt=null"]).datamodule.system_prompt is None


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("promt.txt", "there is no file promt.txt"),
        (Path("prompt"), "there is no file prompt"),
        (" ", "system_prompt is empty"),
        ("empty.txt", "empty.txt is empty"),
        ("latin.txt", "save it as UTF-8"),
    ],
)
def test_one_that_cannot_be_read_is_refused(given, cause):
    Path("empty.txt").write_text("\n")
    Path("latin.txt").write_bytes("café au lait".encode("cp1252"))

    with pytest.raises(UserError, match=cause):
        SFTData("rows.jsonl", system_prompt=given)
