"""The layouts of other trainers, of hosted services and of public data sets. All rows here are model-written."""

import copy
import json
import random
import re
from contextlib import suppress

import pytest

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.formats import choose_format
from lit_llm.data.notes import DroppedRow
from lit_llm.data.records import Conversation, Document, Pair, Pretokenized, RecordGroup, Segments, SourceTarget
from lit_llm.data.tokenize import Encoder
from lit_llm.errors import RowError, UserError
from tests.data.chat.reading import published

S = {"role": "system", "content": "S"}
Q, R = ({"role": "user", "content": text} for text in "QR")
A, B, C = ({"role": "assistant", "content": text} for text in "ABC")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "sky", "description": "Tells", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "Oslo"}
CALL = {"name": "sky", "arguments": ARGUMENTS}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
RESULT = {"role": "tool", "content": '{"c": 3}'}


def parse(row, pairs=False, **source):
    return choose_format([row], source, pairs=pairs).parse(row)


def in_parts(message, key="content", **part):
    role = "model" if key == "parts" and message["role"] == "assistant" else message["role"]
    return {"role": role, key: [{**part, "value" if part else "text": message["content"]}]}


@pytest.mark.parametrize(
    "row",
    [
        {"system": [{"text": "S"}], "messages": list(map(in_parts, [Q, A, R, B]))},
        {"system": '[{"text": "S"}]', "messages": json.dumps(list(map(in_parts, [Q, A, R, B])))},
        {"systemInstruction": in_parts(S, "parts"), "contents": [in_parts(one, "parts") for one in (Q, A, R, B)]},
        {"systemInstruction": json.dumps(in_parts(S, "parts")), "contents": json.dumps([Q, A, R, B])},
        {"system": "[{'type': 'text', 'text': 'S'}]", "messages": str([Q, A, R, B])},
        {"conversation": [{one["role"]: one["content"]} for one in (S, Q, A, R, B)]},
        {"messages": [S, Q, {**A, "role": "added_assistant"}, {**R, "role": "added_user"}, B]},
        {"messages": [in_parts(one, type="text") | {"loss_weight": 1.0} for one in (S, Q, A, R, B)]},
        {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}, {"human": "R", "assistant": "B"}]},
        {"conversation": [{"system": "S", "input": "Q", "output": "A"}, {"input": "R", "output": "B"}]},
        {"system": "S", "conversation": [["Q", "A"], ["R", "B"]]},
        {"system": "S", "data": ["Q", "A", "R", "B"]},
        {"messages": [json.dumps(one) for one in (S, Q, A, R, B)]},
        {"conversations": {"from": ["system", "human", "gpt", "human", "chatgpt"], "value": list("SQARB")}},
        {"system": "S", "thread": [{"role": "prompter", "text": "Q"}, A, {"role": "prompter", "text": "R"}, B]},
        {"system": "SYSTEM: S", "chat": "USER: Q\n\n\nASSISTANT: A <|endoftext|>\n\n\nUSER: R ASSISTANT: B"},
    ],
    ids=[
        "bedrock",
        "bedrock_csv",
        "vertex",
        "vertex_csv",
        "anthropic_csv",
        "one_speaker_each",
        "xtuner_roles",
        "llama_factory",
        "firefly",
        "xtuner",
        "lists",
        "ultrachat",
        "strings",
        "columns",
        "oasst",
        "glaive",
    ],
)
def test_each_layout_gives_the_same_chat(row):
    assert parse(row) == Conversation([S, Q, A, R, B])


@pytest.mark.parametrize("names", ["article summary", "message_1 message_2", "problem generated_solution"])
def test_rarer_names_of_a_prompt_and_its_answer(names):
    assert parse(dict(zip(names.split(), "QA", strict=True))) == Conversation([Q, A])


def test_a_system_message_that_merely_is_json_stays_text():
    system = '{"role": "pilot", "parts": ["wing"]}'

    assert parse({"system": system, "messages": [Q, A]}).messages[0]["content"] == system


def test_a_rarer_name_takes_no_file_from_a_usual_one():
    assert parse({"text": "T", "article": "Q", "summary": "A", "input_ids": [1], "data": ["Q", "A"]}) == Document("T")


UPPER_CASE = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
TOOL_ROWS = {
    "bedrock": {
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "sky", "description": "Tells", "inputSchema": {"json": PARAMETERS}}}]
        },
        "messages": [
            Q,
            {"role": "assistant", "content": [{"toolUse": {"name": "sky", "input": ARGUMENTS}}]},
            {"role": "user", "content": [{"toolResult": {"content": [{"json": {"c": 3}}]}}]},
            A,
        ],
    },
    "vertex": {
        "tools": [{"functionDeclarations": [{**FUNCTION, "parameters": UPPER_CASE}]}],
        "contents": [
            Q,
            {"role": "model", "parts": [{"functionCall": {"name": "sky", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"c": 3}}}]},
            A,
        ],
    },
    "vertex, with no role for the result": {
        "tools": TOOLS,
        "contents": [Q, CALLING, {"parts": [{"functionResponse": {"response": {"c": 3}}}]}, A],
    },
    "anthropic": {
        "tools": [{"name": "sky", "description": "Tells", "input_schema": PARAMETERS}],
        "messages": [
            Q,
            {"role": "assistant", "content": [{"type": "tool_use", "name": "sky", "input": ARGUMENTS}]},
            {"role": "user", "content": [{"type": "tool_result", "content": RESULT["content"]}]},
            A,
        ],
    },
    "responses": {
        "tools": [{"type": "function", **FUNCTION}],
        "messages": [Q, {"type": "function_call", **CALL}, {"type": "function_call_output", "output": '{"c": 3}'}, A],
    },
    "llama_factory": {
        "tools": json.dumps([FUNCTION]),
        "messages": [
            Q,
            {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
            in_parts(RESULT, type="text"),
            A,
        ],
    },
    "swift": {
        "tools": json.dumps(TOOLS),
        "messages": [Q, {"role": "tool_call", "content": json.dumps(CALL)}, {**RESULT, "role": "tool_response"}, A],
    },
    "dolci": {
        "messages": [
            {**Q, "functions": json.dumps(TOOLS)},
            {"role": "assistant", "content": None, "function_calls": "sky(city='Oslo')"},
            {**RESULT, "role": "environment"},
            A,
        ],
    },
    "glaive": {
        "system": f"SYSTEM: {json.dumps(FUNCTION, indent=2)}\n",
        "chat": 'USER: Q\n\n\nASSISTANT: <functioncall> {"name": "sky", "arguments": \'{"city": "Oslo"}\'} '
        '<|endoftext|>\n\n\nFUNCTION RESPONSE: {"c": 3}\n\n\nASSISTANT: A <|endoftext|>',
    },
}


@pytest.mark.parametrize("row", TOOL_ROWS.values(), ids=TOOL_ROWS)
def test_each_layout_gives_the_same_tools_call_and_result(row):
    assert parse(row) == Conversation([Q, CALLING, RESULT, A], TOOLS)


def test_a_result_part_keeps_the_id_of_its_call():
    calling = {"role": "assistant", "content": [{"toolUse": {"toolUseId": "t1", "name": "sky", "input": {}}}]}
    answering = {"role": "user", "content": [{"toolResult": {"toolUseId": "t1", "content": [{"text": "3"}]}}, "R"]}

    _, call, result, question = parse({"messages": [Q, calling, answering]}).messages

    assert call["tool_calls"][0]["id"] == "t1"
    assert (result, question) == ({"role": "tool", "content": "3", "tool_call_id": "t1"}, R)


def test_an_id_may_stand_beside_the_value_of_its_part():
    calling = {**A, "content": [{"type": "tool_call", "tool_call_id": "t1", "value": json.dumps(CALL)}]}
    answering = {**RESULT, "content": [{"type": "tool_result", "tool_call_id": "t1", "value": "3"}]}

    _, call, result = parse({"messages": [Q, calling, answering]}).messages

    assert (call["tool_calls"][0]["id"], result["tool_call_id"], result["content"]) == ("t1", "t1", "3")


def test_xlam_answers_with_calls_and_its_parameters_become_a_schema():
    tools = json.dumps([{**FUNCTION, "parameters": PARAMETERS["properties"]}])

    assert parse({"query": "Q", "answers": json.dumps([CALL]), "tools": tools}) == Conversation([Q, CALLING], TOOLS)


@pytest.mark.parametrize("text", ["sky('Oslo')", "sky(city=open('x'))", "sky(**{'a': 1})", "sky(city="])
def test_a_python_call_needs_named_and_literal_arguments(text):
    with pytest.raises(RowError, match="write calls as JSON"):
        parse({"messages": [Q, {"role": "assistant", "function_calls": text}]})


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, {**A, "content": [{"reasoningContent": {"reasoningText": {"text": "T"}}}, {"text": "A"}]}]},
        {"contents": [Q, {"role": "model", "parts": [{"text": "T", "thought": True}, {"text": "A"}]}]},
        {"messages": [Q, {**A, "content": [{"type": "thinking", "thinking": [{"type": "text", "text": "T"}]}, "A"]}]},
        {"question": "Q", "Complex_CoT": "T", "response": "A"},
        {"messages": [Q, A], "reasoning": "T"},
    ],
    ids=["bedrock", "vertex", "mistral", "column", "beside a chat"],
)
def test_each_layout_gives_the_same_reasoning(row):
    assert parse(row).messages == [Q, {**A, "reasoning_content": "T"}]


@pytest.mark.parametrize("mode", ["off", "On", "FALSE", "high", True])
def test_a_column_that_says_whether_the_model_reasoned_is_not_its_reasoning(mode):
    row = {"input": [Q], "output": "A", "reasoning": mode}
    notes = []

    assert choose_format([row], {}, pairs=False).parse(row, notes).messages == [Q, A]
    assert 'not using the column "reasoning"' in notes


def test_a_call_turn_may_begin_with_reasoning():
    turn = {"from": "function_call", "value": f"<think>\nT\n</think>\n\n{json.dumps(CALL)}"}

    assert parse({"conversations": [Q, turn]}).messages == [Q, {**CALLING, "reasoning_content": "T"}]


@pytest.mark.parametrize(
    "columns",
    [
        {"chat_template_kwargs": {"enable_thinking": False, "other": None}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": "FALSE"},
    ],
)
def test_a_row_may_have_template_variables(columns):
    assert parse({"prompt": "Q", "completion": "A", **columns}).template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    "row", [{"messages": [A]}, {"conversation": [{"system": "", "input": "", "output": "A"}]}], ids=["swift", "xtuner"]
)
def test_a_chat_of_one_answer_is_text_for_pre_training(row):
    assert parse(row) == Document("A")


def test_self_instruct_gives_a_chat_for_each_instance():
    row = {"instruction": "Q", "instances": [{"input": "", "output": "A"}, {"input": "1", "output": "B"}]}

    assert [chat.messages for chat in parse(row).records] == [[Q, A], [{**Q, "content": "Q\n\n1"}, B]]


def test_segments_and_token_ids_say_their_own_targets():
    segments = [{"label": False, "text": "Q"}, {"label": True, "text": "A"}]
    padded = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]}

    assert parse({"segments": segments}) == Segments((("Q", False), ("A", True)))
    assert parse(padded) == Pretokenized([5, 6, 7], [False, True, True])
    assert parse({"input_ids": [5, 6], "completion_mask": [0, 1]}) == Pretokenized([5, 6], [False, True])


def bedrock_candidate(text, label):
    return {"content": [{"text": text}], "preferenceLabel": label}


PAIR_ROWS = {
    "swift": {"messages": [Q, A], "rejected_response": "B"},
    "swift messages": {"messages": [Q, A], "rejected_messages": [Q, B]},
    "swift query": {"query": "Q", "response": "A", "rejected_response": "B"},
    "llama_factory": {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
    "two outputs": {"instruction": "Q", "input": "", "output": ["A", "B"]},
    "stack exchange": {"question": "Q", "response_j": "A", "response_k": "B"},
    "pku": {"prompt": "Q", "response_0": "B", "response_1": "A", "better_response_id": 1},
    "bedrock": {
        "messages": [
            in_parts(Q),
            {
                "role": "assistant",
                "candidates": [bedrock_candidate("B", "non-preferred"), bedrock_candidate("A", "preferred")],
            },
        ]
    },
    "vertex": {
        "contents": [in_parts(Q, "parts")],
        "completions": [
            {"score": 0, "completion": in_parts(B, "parts")},
            {"score": 1, "completion": in_parts(A, "parts")},
        ],
    },
    "nectar": {
        "prompt": "\n\nHuman: Q\n\nAssistant: ",
        "answers": [{"answer": "C", "rank": 2}, {"answer": "B", "rank": 3}, {"answer": "A", "rank": 1}],
    },
}


@pytest.mark.parametrize("row", PAIR_ROWS.values(), ids=PAIR_ROWS)
def test_each_layout_gives_the_same_pair(row):
    pair = parse(row, pairs=True)

    assert (pair.chosen.messages, pair.rejected.messages) == ([Q, A], [Q, B])
    assert parse(row, format="chosen").messages == [Q, A]


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}, "Say which is which"),
        ({"prompt": "Q", "completions": ["A", "B"], "labels": [True, False]}, "Say which is which"),
        (PAIR_ROWS["nectar"], "the rows are preference pairs"),
    ],
    ids=["squad", "stepwise", "nectar"],
)
def test_several_answers_are_called_pairs_only_if_they_could_be_read_as_pairs(row, advice):
    with pytest.raises(UserError, match=advice):
        parse(row)


@pytest.mark.parametrize("name", ["bedrock", "vertex", "nectar"])
def test_ranked_answers_may_be_strings_of_json_as_in_a_table(name):
    row = PAIR_ROWS[name]
    in_a_table = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}

    pair = parse(in_a_table, pairs=True)

    assert (pair.chosen.messages, pair.rejected.messages) == ([Q, A], [Q, B])


def test_a_rejected_response_replaces_the_last_answer_only():
    sides = (Conversation([Q, A, R, answer], unscored=frozenset({1})) for answer in (B, C))

    assert parse({"messages": [Q, A, R, B], "rejected_response": "C"}, pairs=True) == Pair(*sides)


def test_two_plain_texts_part_at_the_word_in_which_they_differ():
    row = {"chosen": "The sea is green.", "rejected": "The sea is grey."}

    assert parse(row, pairs=True) == Pair(SourceTarget("The sea is", " green."), SourceTarget("The sea is", " grey."))
    with pytest.raises(UserError, match="prompt: COLUMN"):
        parse({"ask": "Q", **row}, pairs=True)


def test_answers_of_equal_rank_are_no_pair():
    with pytest.raises(DroppedRow, match="no answer is preferred"):
        parse({"prompt": "Q", "answers": [{"answer": "A", "rank": 1}, {"answer": "B", "rank": 1}]}, pairs=True)


def node(text, *replies, **fields):
    return {"text": text, "role": "prompter" if text in "QR" else "assistant", "replies": list(replies), **fields}


TREE = node(
    "Q", node("A", node("R", node("B", rank=0), node("C", rank=1)), rank=1), node("C", rank=0), node("X", deleted=True)
)


def test_each_reply_of_a_tree_is_learned_once():
    chats = Conversation([Q, A, R, B]), Conversation([Q, A, R, C], unscored=frozenset({1})), Conversation([Q, C])

    assert parse({"message_tree_id": "t", "prompt": TREE}) == RecordGroup(chats)
    assert parse({"prompt": json.dumps(TREE)}) == RecordGroup(chats)


def test_a_tree_gives_a_pair_for_each_question_with_ranked_replies():
    pairs = parse({"prompt": TREE}, pairs=True).records

    assert [(pair.chosen.messages, pair.rejected.messages[-1]) for pair in pairs] == [([Q, C], A), ([Q, A, R, B], C)]


@pytest.mark.parametrize(
    ("row", "pairs", "problem"),
    [
        ({"instruction": "Q", "instances": [{"input": "1"}]}, False, 'each instance needs an "output"'),
        ({"instruction": "Q", "output": "A", "history": [["R", 1e999]]}, False, '"history" holds an infinite number'),
        ({"messages": [Q, {**A, "content": [{"text": 1e999}]}]}, False, "a text part holds an infinite number"),
        ({"segments": [{"text": "Q"}]}, False, '"label": true or false'),
        ({"input_ids": [1, 2], "labels": [2, 3]}, False, "do not shift the labels"),
        ({"input_ids": [1, 2], "labels": [1]}, False, "has 1 numbers, but there are 2 tokens"),
        ({"messages": [Q, A], "chat_template_kwargs": [1]}, False, "write it as an object"),
        ({"messages": [Q, {**A, "content": [{"type": "chart"}]}]}, False, 'has the type "chart"'),
        ({"message_id": "b", "parent_id": "a", "role": "assistant", "text": "A"}, False, "keep each tree whole"),
        ({"message_id": "b", "parent_id": "b", "role": "assistant", "text": "A"}, False, "keep each tree whole"),
        (PAIR_ROWS["bedrock"], False, "these are preference pairs"),
        ({"prompt": "Q", "answers": [{"answer": "A"}]}, True, 'a number under "score" or "rank"'),
        ({**PAIR_ROWS["pku"], "better_response_id": 2}, True, "it must be 0 or 1"),
    ],
)
def test_a_row_that_is_not_understood_says_what_was_expected(row, pairs, problem):
    with pytest.raises(RowError, match=re.escape(problem)):
        parse(row, pairs)


def places_in(value):
    """(container, key) of each value inside `value`."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


ODD_VALUES = [None, "", "x", "{", "[1]", 0, -1, 2.5, True, [], {}, [None], [[]], [{}], {"x": 1}, ["x", "y"], [Q], Q]
MARKED = {**A, "loss": True, "train_detail": [{"begin_offset": 0, "end_offset": 0, "train": True}]}
OTHER_ROWS = [
    {"prompt": TREE},
    {"message_id": "a", "parent_id": None, "role": "assistant", "text": "A", "rank": 0},
    {"messages": [Q, MARKED], "label": True, "chat_template_kwargs": {"enable_thinking": True}, "reasoning": "T"},
    {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
    {"segments": [{"label": True, "text": "AB"}]},
    {"input_ids": [5, 6], "labels": [-100, 6], "attention_mask": [1, 1]},
    {"chosen": "It is wet", "rejected": "It is dry"},
]


@pytest.mark.parametrize("pairs", [False, True])
def test_a_damaged_row_of_any_layout_is_read_dropped_or_explained(pairs):
    draw = random.Random(0)
    encoder = Encoder(ChatTemplate(published("qwen3")), 999)
    outcomes = set()
    for sound in [*TOOL_ROWS.values(), *PAIR_ROWS.values(), *OTHER_ROWS] * 20:
        row = copy.deepcopy(sound)
        container, key = draw.choice(list(places_in(row)))
        container[key] = draw.choice(ODD_VALUES)
        with suppress(UserError, DroppedRow):
            record = choose_format([draw.choice([sound, row])], {}, pairs=pairs).parse(row)
            (encoded,) = encoder.encode([record])

            assert sum(map(bool, (encoded.examples, encoded.dropped, encoded.error))) == 1
            outcomes.add(bool(encoded.examples))
    assert outcomes == {True, False}
