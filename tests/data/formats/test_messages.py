import json
import re

import pytest

from lit_llm.data.formats import choose_format
from lit_llm.data.records import Conversation
from lit_llm.errors import RowError

HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
SCHEMA = {"name": "weather", "parameters": {"properties": {"Unit": {"default": None}, "city": {"type": "string"}}}}


def parse(messages, roles=None, **columns):
    row = {"messages": messages, **columns}
    return choose_format([row], {"roles": roles or {}}, pairs=False).parse(row)


def reply(**fields):
    return parse([HI, {"role": "assistant", **fields}]).messages[1]


@pytest.mark.parametrize(
    "messages",
    [
        [HI, HELLO],
        json.dumps([HI, HELLO]),
        repr([HI, HELLO]),
        [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}],
        [{" Role": "USER ", "Content": "Hi"}, {"ROLE": " Assistant", "content ": "Hello"}],
        [{**HI, "name": None, "tool_calls": None}, {**HELLO, "tool_calls": [], "reasoning": "", "weight": None}],
        [{**HI, "content": [{"type": "text", "text": "H", "image_url": None}, "i"]}, HELLO],
    ],
    ids=["plain", "json", "pandas", "sharegpt", "case", "nulls", "parts"],
)
def test_every_spelling_gives_the_same_chat(messages):
    assert parse(messages) == Conversation([HI, HELLO])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_goes_by_several_names(key):
    assert reply(content="Hello", **{key: "Greet."}) == {**HELLO, "reasoning_content": "Greet."}


def test_reasoning_may_be_a_content_part():
    parts = [{"type": "thinking", "thinking": "Greet."}, {"type": "text", "text": "Hello"}]
    assert reply(content=parts) == {**HELLO, "reasoning_content": "Greet."}


@pytest.mark.parametrize(
    "fields",
    [
        {"content": None, "tool_calls": [CALL]},
        {"tool_calls": json.dumps([CALL])},
        {"tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]},
        {"tool_calls": [{"name": "weather", "parameters": {"city": "Oslo"}}]},
        {"function_call": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
        {"role": "function_call", "content": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
    ],
)
def test_every_spelling_gives_the_same_call(fields):
    assert reply(**fields) == CALLING


def test_calls_and_results_keep_their_ids():
    result = {"role": "tool", "content": "3 C", "tool_call_id": "a1", "name": "weather"}
    messages = [HI, {**CALLING, "tool_calls": [{"id": "a1", **CALL}]}, result, HELLO]
    assert parse(messages).messages == messages


def test_sharegpt_words_and_the_calls_after_them_are_one_turn():
    call = {"from": "function_call", "value": json.dumps(CALL["function"])}
    turns = [HI, {"from": "gpt", "value": "Hello"}, call, call, {"from": "observation", "value": "3 C"}]
    assert parse(turns).messages == [HI, {**HELLO, "tool_calls": [CALL, CALL]}, {"role": "tool", "content": "3 C"}]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"t": "3 °C"}, '{"t": "3 °C"}'),
        ([{"type": "file"}], '[{"type": "file"}]'),
        ([{"type": "text", "text": "a"}], "a"),
    ],
)
def test_a_structured_result_is_written_as_json(result, text):
    assert reply(role="tool", content=result) == {"role": "tool", "content": text}


@pytest.mark.parametrize("tools", [[SCHEMA], SCHEMA, json.dumps([SCHEMA]), [json.dumps(SCHEMA)]])
def test_schemas_are_wrapped_and_otherwise_stay_as_written(tools):
    assert json.dumps(parse([HI, HELLO], tools=tools).tools) == json.dumps([{"type": "function", "function": SCHEMA}])


@pytest.mark.parametrize("tools", [None, "", "[]", []])
def test_no_tools_are_none(tools):
    assert parse([HI, HELLO], tools=tools).tools is None


def test_a_weight_of_zero_leaves_an_assistant_turn_masked():
    turns = [{**HI, "weight": 0}, {**HELLO, "weight": 0.0}, HI, {**HELLO, "weight": "1"}]
    assert parse(turns, system="Be kind.") == Conversation(
        [{"role": "system", "content": "Be kind."}, HI, HELLO, HI, HELLO], unscored=frozenset({2})
    )


def test_a_system_column_may_repeat_the_system_message_but_not_contradict_it():
    turns = [{"role": "system", "content": "Be kind."}, HI, HELLO]
    assert parse(turns, system="Be kind.").messages == turns
    with pytest.raises(RowError, match="differs from the conversation's own system message"):
        parse(turns, system="Be brief.")


def test_roles_can_be_mapped():
    turns = [{"role": 0, "content": "Hi"}, {"role": "Bot", "content": "Hello"}]
    assert parse(turns, roles={"0": "user", "bot": "assistant"}).messages == [HI, HELLO]


@pytest.mark.parametrize("messages", [None, [], "", [{"role": "assistant", "content": None}]])
def test_an_empty_chat_has_an_empty_answer(messages):
    assert parse(messages).messages == [{"role": "assistant", "content": ""}]


@pytest.mark.parametrize(
    ("turn", "problem"),
    [
        ({**HELLO, "role": "bot"}, 'role "bot" is unknown; map it with roles: {bot: assistant} (message 2 of'),
        ({"content": "Hello"}, "has no role"),
        ({"role": "assistant", "body": "Hello"}, 'put its text under "content"'),
        ("Hello", "'Hello' is not a message"),
        ({**HELLO, "weight": 0.5}, "a weight of 0.5 is not supported"),
        ({**HELLO, "weight": -1}, "a weight of -1 is not supported"),
        ({**HI, "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, 'has the type "image_url"'),
        ({**HELLO, "content": {"city": "Oslo"}}, "where text is needed"),
        ({**HI, "tool_calls": [CALL]}, "move the calls to an assistant message"),
        ({**HELLO, "tool_calls": [{"arguments": {}}]}, "names no function"),
        ({**HELLO, "tool_calls": [{"name": "f", "arguments": "{city"}]}, "of the call to f is not valid JSON"),
        ({**HELLO, "tool_calls": [{"name": "f", "arguments": "[1]"}]}, "write the arguments as an object"),
        ({**HELLO, "tool_calls": [{"name": "f", "arguments": '{"a": "\\ud83d"}'}]}, "lone surrogate"),
    ],
)
def test_a_broken_turn_is_explained(turn, problem):
    with pytest.raises(RowError, match=re.escape(problem)):
        parse([HI, turn])


def test_endless_nesting_is_a_row_error():
    with pytest.raises(RowError, match="is not valid JSON"):
        parse("[" * 100_000)
