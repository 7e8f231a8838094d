import json

import pytest

from lit_llm.data.formats import choose_format
from lit_llm.data.records import Conversation, Document, SourceTarget
from lit_llm.errors import RowError

SYSTEM = {"role": "system", "content": "S"}
Q1, Q2 = ({"role": "user", "content": text} for text in ("Q1", "Q2"))
A1, A2 = ({"role": "assistant", "content": text} for text in ("A1", "A2"))


def parse(**row):
    return choose_format([row], {}, pairs=False).parse(row)


@pytest.mark.parametrize(
    ("instruction", "input", "asked"),
    [("Add.", "1, 2", "Add.\n\n1, 2"), ("Add.", "", "Add."), ("Add.", None, "Add."), ("", "1, 2", "1, 2")],
)
def test_alpaca_joins_instruction_and_input_with_a_blank_line(instruction, input, asked):
    assert parse(instruction=instruction, input=input, output="A1") == Conversation(
        [{"role": "user", "content": asked}, A1], instruction=(instruction, input or "")
    )


@pytest.mark.parametrize("history", [[["Q1", "A1"]], '[["Q1", "A1"]]', [Q1, A1]])
def test_alpaca_history_comes_after_the_system_message_and_is_a_target(history):
    assert parse(instruction="Q2", output="A2", history=history, system="S") == Conversation(
        [SYSTEM, Q1, A1, Q2, A2], instruction=("Q2", "")
    )


def test_a_history_of_another_shape_is_refused():
    with pytest.raises(RowError, match=r"write it as \[\[question, answer\], ...\]"):
        parse(instruction="Q2", output="A2", history=["Q1", "A1"])


@pytest.mark.parametrize("prompt", ["Q1", Q1, [Q1], json.dumps([Q1])])
@pytest.mark.parametrize("completion", ["A1", [A1], json.dumps(A1), [Q1, A1]])
def test_prompt_and_completion_may_each_be_text_or_messages(prompt, completion):
    assert parse(prompt=prompt, completion=completion) == Conversation([Q1, A1])


def test_the_assistant_turns_of_a_prompt_are_masked():
    assert parse(prompt=[Q1, A1, Q2], completion=[A2], system="S") == Conversation(
        [SYSTEM, Q1, A1, Q2, A2], unscored=frozenset({2})
    )


def test_source_and_target_stay_apart():
    assert parse(source="Oui ", target=1) == SourceTarget("Oui ", "1")


def test_text_is_a_document():
    assert parse(text=" Once.\n") == Document(" Once.\n")
    assert parse(text=None) == Document("")


def test_a_list_where_text_is_needed_is_refused():
    with pytest.raises(RowError, match=r""""output" holds \['a', 'b'\], where text is needed"""):
        parse(instruction="Q1", output=["a", "b"])
