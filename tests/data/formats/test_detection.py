import json
import pickle
import re
from importlib.resources import files

import pytest

from lit_llm.data.formats import choose_format
from lit_llm.errors import RowError, UserError

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
SHAREGPT = [{"from": "human", "value": "Q"}]
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
TRANSCRIPT = "\n\nHuman: Q\n\nAssistant: A"


def row(columns):
    return dict.fromkeys(columns.split(","), "x")


def choose(*rows, pairs=False, **source):
    return choose_format(rows, source, pairs=pairs)


@pytest.mark.parametrize(
    ("fields", "description"),
    [
        ({"messages": CHAT}, "messages"),
        ({"messages": CHAT, **row("prompt,response")}, 'messages (not using "prompt", "response")'),
        ({"conversations": SHAREGPT, "system": "S"}, "sharegpt"),
        ({"conversation": CHAT}, 'messages (messages from "conversation")'),
        (row("instruction,input,output"), "alpaca"),
        (row("instruction,input,output,text,prompt"), 'alpaca (not using "text", "prompt")'),
        (row("instruction,output,source"), 'alpaca (not using "source")'),
        (row("instruction,context,response"), 'alpaca (output from "response", input from "context")'),
        (row("question,context,output"), 'alpaca (instruction from "question", input from "context")'),
        (row(" Prompt ,COMPLETION"), "prompt_completion"),
        (row("prompt,Answer"), 'prompt_completion (completion from "Answer")'),
        (row("question,answer"), 'prompt_completion (prompt from "question", completion from "answer")'),
        ({"input": CHAT[:1], "output": "A"}, 'prompt_completion (prompt from "input", completion from "output")'),
        (row("source,target"), "source_target"),
        (row("input,output"), 'source_target (source from "input", target from "output")'),
        (row("text,source"), 'text (not using "source")'),
    ],
)
def test_sft_formats_are_detected_and_guesses_reported(fields, description):
    assert choose(fields).describe() == description


@pytest.mark.parametrize(
    ("fields", "description"),
    [
        (PAIR, "preference"),
        ({**PAIR, "chosen": CHAT, "messages": CHAT}, 'preference (not using "messages")'),
        ({"chosen": CHAT, "rejected": CHAT}, "implicit_preference"),
        (row("system,question,chosen,rejected"), "orca"),
        ({"conversations": SHAREGPT, **row("chosen,rejected")}, "sharegpt_pairs"),
        (row("instruction,input,chosen,rejected"), "alpaca_pairs"),
        ({"chosen": TRANSCRIPT, "rejected": TRANSCRIPT}, "hh"),
    ],
)
def test_pair_formats_are_detected(fields, description):
    assert choose(fields, pairs=True).describe() == description


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        ({"ask": "Q", "Say": "A"}, {"columns": {"prompt": "ask", "completion": "say"}}),
        ({"ask": "Q", "say": "A"}, {"columns": {"question": "ask", "answer": "say"}}),
        ({"input": "Q", "output": "A"}, {"format": "Prompt-Completion"}),
        ({"prompt": "Q", "answer": "A", "Answer": "B"}, {"columns": {"completion": "answer"}}),
        ({"prompt": "Q", "system": "A"}, {"columns": {"completion": "system"}}),
        ({"messages": CHAT, "system": "S"}, {"columns": {"system": ""}}),
        (PAIR, {"columns": {"completion": "chosen"}}),
        ({**PAIR, "chosen": CHAT}, {"columns": {"messages": "chosen"}}),
        ({**PAIR, "messages": CHAT}, {"format": "messages"}),
        (PAIR, {"format": "chosen"}),
        ({"chosen": TRANSCRIPT, "rejected": TRANSCRIPT + "!"}, {"format": "chosen"}),
    ],
)
def test_settings_decide_how_columns_are_read(fields, source):
    assert choose(fields, **source).parse(fields).messages == CHAT


@pytest.mark.parametrize(
    ("fields", "source", "problem"),
    [
        (row("a,b"), {}, 'the columns "a", "b" fit no format'),
        (row("a,b"), {}, "prompt_completion: prompt, completion"),
        (row("prompt,text"), {}, "fit no format for certain"),
        (row("question,answer,solution"), {}, "columns: {prompt: question, completion: solution}"),
        (row("prompt,answer,Answer"), {}, "more than one way"),
        (row("prompt,completion,source,target"), {}, "format: source_target, columns: {source: source"),
        (row("a,b"), {"format": "alpaca"}, "format alpaca needs instruction, output, but the columns are"),
        (row("text"), {"format": "chatml"}, 'format "chatml" is unknown'),
        (row("a,b"), {"columns": {"a": "prompt"}}, 'columns: "a" is unknown; write {OURS: YOURS}'),
        (row("a,b"), {"columns": {"prompt": "c"}}, 'no column "c"; they have "a", "b"'),
        (row("a,b"), {"columns": {"prompt": "{a}: {b}", "completion": "c"}}, 'they have "a", "b". Correct the name'),
        ({"messages": CHAT}, {"roles": {"assistant": "bot"}}, '"assistant" cannot mean "bot"'),
        (row("q,chosen,rejected"), {"pairs": True}, "columns: {prompt: COLUMN"),
    ],
)
def test_columns_that_cannot_be_read_for_certain_are_refused(fields, source, problem):
    with pytest.raises(UserError, match=re.escape(problem)):
        choose(fields, **source)


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        (PAIR, {}),
        ({"conversations": SHAREGPT, **row("chosen,rejected")}, {}),
        (PAIR, {"format": "preference"}),
        (row("prompt,a,b"), {"columns": {"chosen": "a", "rejected": "b"}}),
    ],
)
def test_pairs_given_to_sft_name_the_classes_that_take_them(fields, source):
    with pytest.raises(UserError, match=r"DPOModule and PreferenceData.*format: chosen"):
        choose(fields, **source)


@pytest.mark.parametrize("source", [{}, {"format": "messages"}])
def test_chats_given_to_dpo_name_the_columns_and_classes_needed(source):
    with pytest.raises(UserError, match=r"need the columns chosen and rejected.*SFTModule and SFTData"):
        choose({"messages": CHAT}, pairs=True, **source)


def test_a_stray_row_does_not_decide_the_format_and_is_an_error_of_its_own():
    stray = {"messages": CHAT}
    format = choose(stray, row("prompt,completion"), row("Prompt,Completion"), row("prompt,completion"))
    with pytest.raises(RowError, match='the row lacks "prompt", "completion", which the prompt_completion format'):
        format.parse(stray)


def test_later_rows_may_spell_columns_differently_and_bring_optional_ones():
    late = choose(row("instruction,output")).parse({"Instruction": "Q", "Input": "I", "output": "A", "system": "S"})
    assert [message["content"] for message in late.messages] == ["S", "Q\n\nI", "A"]


def test_the_exclude_if_column_is_not_reported_as_unused():
    assert choose(row("text,Spam"), exclude_if="spam").describe() == "text"


def test_a_format_can_be_sent_to_another_process():
    format = choose(PAIR, pairs=True, roles={"bot": "assistant"})
    assert pickle.loads(pickle.dumps(format)) == format


@pytest.mark.parametrize(("name", "format", "count"), [("chats", "messages", 96), ("pairs", "preference", 64)])
def test_the_shipped_samples_need_no_settings(name, format, count):
    lines = (files("lit_llm.data") / "samples" / f"{name}.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    chosen = choose(*rows, pairs=name == "pairs")
    assert chosen.describe() == format
    assert len({repr(chosen.parse(fields)) for fields in rows}) == count
