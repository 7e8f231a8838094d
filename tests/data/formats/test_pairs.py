import json

import pytest

from lit_llm.data.formats import choose_format
from lit_llm.data.records import Conversation, Pair
from lit_llm.errors import RowError

SYSTEM = {"role": "system", "content": "S"}
Q1, Q2 = ({"role": "user", "content": text} for text in ("Q1", "Q2"))
A1, GOOD, BAD, NOTHING = ({"role": "assistant", "content": text} for text in ("A1", "Good", "Bad", ""))
HH = "\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant:"


def parse(row):
    return choose_format([row], {}, pairs=True).parse(row)


def pair(chosen, rejected, unscored=()):
    return Pair(*(Conversation(side, unscored=frozenset(unscored)) for side in (chosen, rejected)))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, Q1], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Q1", "chosen": "Good", "rejected": "Bad", "system": "S"},
        {"system": "S", "question": "Q1", "chosen": "Good", "rejected": "Bad"},
        {"prompt": "Q1", "chosen": [SYSTEM, Q1, GOOD], "rejected": [SYSTEM, Q1, BAD], "messages": [SYSTEM, Q1, GOOD]},
        {"prompt": [SYSTEM, Q1], "chosen": [Q1, GOOD], "rejected": [Q1, BAD]},
        {"chosen": json.dumps([SYSTEM, Q1, GOOD]), "rejected": json.dumps([SYSTEM, Q1, BAD])},
        {"conversations": [SYSTEM, Q1], "chosen": {"from": "gpt", "value": "Good"}, "rejected": "Bad"},
        {"input": {"messages": [SYSTEM, Q1]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
    ids=["messages", "strings", "orca", "ultrafeedback", "repeated", "implicit", "sharegpt", "openai"],
)
def test_every_layout_gives_the_same_pair(row):
    assert parse(row) == pair([SYSTEM, Q1, GOOD], [SYSTEM, Q1, BAD])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q1, A1, Q2], "chosen": "Good", "rejected": "Bad"},
        {"prompt": "Q2", "chosen": [Q1, A1, Q2, GOOD], "rejected": [Q1, A1, Q2, BAD]},
        {"chosen": [Q1, A1, Q2, GOOD], "rejected": [Q1, A1, Q2, BAD]},
        {"chosen": f"{HH} Good", "rejected": f"{HH} Bad"},
        {"prompt": HH, "chosen": " Good", "rejected": " Bad"},
    ],
    ids=["explicit", "quoted", "implicit", "hh", "split hh"],
)
def test_the_assistant_turns_of_the_prompt_are_masked(row):
    assert parse(row) == pair([Q1, A1, Q2, GOOD], [Q1, A1, Q2, BAD], unscored={1})


def test_every_assistant_turn_after_the_prompt_is_a_target():
    row = {"prompt": {"from": "human", "value": "Q1"}, "chosen": [A1, Q2, GOOD], "rejected": [A1, Q2, BAD]}
    assert parse(row) == pair([Q1, A1, Q2, GOOD], [Q1, A1, Q2, BAD])


def test_an_implicit_prompt_ends_where_the_sides_first_differ():
    row = {"chosen": [Q1, GOOD, Q2, A1], "rejected": [Q1, BAD, Q2, A1]}
    assert parse(row) == pair([Q1, GOOD, Q2, A1], [Q1, BAD, Q2, A1])


def test_identical_sides_keep_their_answer_so_that_they_are_counted_as_identical():
    assert parse({"chosen": [Q1, A1], "rejected": [Q1, A1]}) == pair([Q1, A1], [Q1, A1])


@pytest.mark.parametrize(
    "row", [{"prompt": "Q1", "chosen": "Good"}, {"chosen": [Q1, GOOD]}, {"chosen": "Human: Q1\n\nAssistant: Good"}]
)
def test_a_null_side_has_an_empty_answer(row):
    assert parse({**row, "rejected": None}) == pair([Q1, GOOD], [Q1, NOTHING])


def test_alpaca_pairs_keep_their_instruction_and_do_not_score_their_history():
    row = {"instruction": "Add.", "input": "1, 2", "history": [["Q1", "A1"]], "chosen": "Good", "rejected": "Bad"}
    asked = {"role": "user", "content": "Add.\n\n1, 2"}
    assert parse(row).rejected == Conversation([Q1, A1, asked, BAD], None, frozenset({1}), ("Add.", "1, 2"))


def test_both_sides_get_the_tools():
    both = parse({"prompt": "Q1", "chosen": "Good", "rejected": "Bad", "tools": '[{"name": "f"}]'})
    assert both.chosen.tools == both.rejected.tools == [{"type": "function", "function": {"name": "f"}}]


def test_a_transcript_keeps_its_blank_lines_and_quoted_speakers():
    answer = "One.\n\nTwo, said the Human: yes. "
    assert parse({"chosen": f"{HH} {answer}", "rejected": f"{HH} Bad"}).chosen.messages[-1]["content"] == answer


def test_sides_that_answer_different_questions_are_refused():
    with pytest.raises(RowError, match="do not begin with the same user message"):
        parse({"chosen": [SYSTEM, Q1, GOOD], "rejected": [SYSTEM, Q2, BAD]})


def test_whole_conversations_that_contradict_the_prompt_are_refused():
    with pytest.raises(RowError, match="format: implicit_preference"):
        parse({"prompt": "Q2", "chosen": [Q1, GOOD], "rejected": [Q1, BAD]})
