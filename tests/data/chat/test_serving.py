"""Training text equals serving text, under published templates, and no part of a row is lost in silence."""

import json
import random
from dataclasses import replace

import pytest

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Conversation, Document, MaskedSpan, Pair, SourceTarget
from lit_llm.data.tokenize import Encoder
from tests.data.chat.reading import (
    BASE,
    INSTRUCT,
    TOOLS,
    assistant,
    call,
    chat,
    encode,
    load,
    published,
    result,
    runs,
    sequences,
    shown,
    small,
    system,
    user,
    with_published_template,
)

IN_A_FIELD = assistant("Nine.", reasoning_content="Three threes.")
INLINE = assistant("<think>\nThree threes.\n</think>\n\nNine.")
CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TWO_CALLS = assistant("", tool_calls=[*call("Oslo")["tool_calls"], *call("Bergen")["tool_calls"]])


def served(tokenizer, messages, tools=None, **variables):
    return tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True, **variables)


def last_answer(tokenizer, encoded):
    """The text before the last run of targets, and that run."""
    context, _, answer = shown(tokenizer, encoded)[-1].rpartition("«")
    return context.replace("«", "").replace("»", ""), answer.partition("»")[0]


def said(encoded):
    return "\n".join(encoded.notes)


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("gemma4_v10", "Nine.<turn|>"),
        ("deepseek_r1_distill", "</think>\n\nNine.<｜end▁of▁sentence｜>"),
        ("glm4_7", "</think>Nine.<|user|>"),
    ],
)
def test_an_answer_follows_the_whole_generation_prompt(name, learned):
    tokenizer = published(name)
    record = chat("Two twos?", "Four.", "Three threes?", "Nine.")

    encoded = encode(tokenizer, record)

    assert last_answer(tokenizer, encoded) == (served(tokenizer, record.messages[:3]), learned)
    assert shown(tokenizer, encoded)[0].startswith(served(tokenizer, record.messages[:1]) + "«")


@pytest.mark.parametrize("answer", [IN_A_FIELD, INLINE], ids=["field", "inline"])
@pytest.mark.parametrize(
    ("name", "variables", "learned"),
    [
        ("deepseek_r1_distill", {}, "Three threes.\n</think>\n\nNine.<｜end▁of▁sentence｜>"),
        ("llama3_1", {}, "<think>\nThree threes.\n</think>\n\nNine.<|eot_id|>"),
        ("qwen3", {}, "<think>\nThree threes.\n</think>\n\nNine.<|im_end|>"),
        ("qwen3_5_nothink", {"enable_thinking": True}, "Three threes.\n</think>\n\nNine.<|im_end|>"),
        ("gemma4_v6", {"enable_thinking": True}, "<|channel>thought\nThree threes.\n<channel|>Nine.<turn|>"),
        (
            "gptoss",
            {},
            "<|channel|>analysis<|message|>Three threes.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Nine.<|return|>",
        ),
    ],
)
def test_reasoning_is_learned_once_and_in_the_templates_form(name, variables, learned, answer):
    tokenizer = published(name)

    encoded = encode(tokenizer, Conversation([user("Q"), answer]))

    assert last_answer(tokenizer, encoded) == (served(tokenizer, [user("Q")], **variables), learned)
    assert all(f"{name}: true" in said(encoded) for name in variables)


def test_old_reasoning_leaves_the_history_as_it_does_at_inference():
    tokenizer = published("deepseek_r1_distill")
    messages = [user("Q"), INLINE, user("R"), assistant("<think>Again.</think>Ten.")]

    encoded = encode(tokenizer, Conversation(messages))

    assert "«Three threes." in shown(tokenizer, encoded)[0]
    assert last_answer(tokenizer, encoded)[0] == served(tokenizer, messages[:3])


def test_both_sides_of_a_pair_get_the_prompt_that_the_reasoning_of_one_needs():
    tokenizer = published("gemma4_v10")
    pair = Pair(chat("Q", "Ten."), Conversation([user("Q"), IN_A_FIELD]))

    prompts = [text.partition("«")[0] for text in shown(tokenizer, encode(tokenizer, pair))]

    assert prompts == [served(tokenizer, [user("Q")], enable_thinking=True)] * 2


def test_reasoning_under_a_prompt_that_is_told_not_to_think_is_dropped_with_a_remedy():
    template = ChatTemplate(published("qwen3"), kwargs={"enable_thinking": False})

    (encoded,) = Encoder(template, 999).encode([Conversation([user("Q"), IN_A_FIELD])])

    assert encoded.dropped == "reasoning with thinking off"
    assert "turn thinking on in chat_template_kwargs" in said(encoded)


def test_an_answer_of_nothing_but_cut_reasoning_is_no_answer():
    assert encode(published("deepseek_r1_distill"), chat("Q", "<think>hm</think>")).dropped == "no answer"


def test_each_row_has_its_own_template_variables_over_the_runs():
    tokenizer = published("qwen3")
    encoder = Encoder(ChatTemplate(tokenizer, kwargs={"enable_thinking": False}), 999)
    rows = [chat("Q", "A", template_kwargs=own) for own in ({"enable_thinking": True}, {}, {"mood": "calm"})]

    results = encoder.encode(rows)

    prompts = [served(tokenizer, [user("Q")], enable_thinking=thinks) for thinks in (True, False, False)]
    assert [last_answer(tokenizer, encoded)[0] for encoded in results] == prompts
    assert results[2].notes == ('not using the template variable "mood"',)


@pytest.mark.parametrize(
    ("name", "messages", "tools", "lost"),
    [
        ("gptoss", [TWO_CALLS, result("3"), result("5"), assistant("A")], TOOLS, "tool calls but one"),
        ("llama3_1", [call("Oslo", "Let me look.")], TOOLS, "text beside its tool calls"),
        ("smollm2", [assistant("A")], TOOLS, "ignores tools"),
        ("phi3", [call("Oslo"), result("3"), assistant("A")], None, "the role tool"),
    ],
)
def test_a_row_of_which_the_template_loses_a_part_is_dropped_with_a_remedy(name, messages, tools, lost):
    encoded = encode(published(name), Conversation([user("Q"), *messages], tools))

    assert encoded.dropped == "the template loses a part"
    assert lost in said(encoded) and "set a chat_template that writes" in said(encoded)
    assert "learned as text" not in said(encoded)


def test_a_call_that_is_lost_from_the_context_drops_the_row_too():
    record = Conversation([user("Q"), TWO_CALLS, result("3"), result("5"), assistant("A")], TOOLS, frozenset({1}))

    assert encode(published("gptoss"), record).dropped == "the template loses a part"


def test_the_shipped_template_for_tools_keeps_every_part():
    messages = [system("S"), user("Q"), {**TWO_CALLS, "content": "Wait."}, result("3"), result("5"), assistant("A")]

    (text,) = shown(load(INSTRUCT), encode(load(INSTRUCT), Conversation(messages, TOOLS), "chatml_tools"))

    assert text.startswith(f"<|im_start|>system\nS\n\nThese tools are available:\n<tools>\n{json.dumps(TOOLS[0])}\n")
    assert f"«Wait.\n{CALL_TEXT}\n{CALL_TEXT.replace('Oslo', 'Bergen')}<|im_end|>»" in text
    assert text.endswith("tool\n<tool_response>\n5\n</tool_response><|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n")


def test_calls_are_learned_as_text_where_the_template_writes_none():
    tokenizer = load("HuggingFaceTB/SmolLM3-3B")

    encoded = encode(tokenizer, Conversation([user("Q"), call("Oslo")], TOOLS))

    assert last_answer(tokenizer, encoded) == (served(tokenizer, [user("Q")], TOOLS), CALL_TEXT + "<|im_end|>")
    assert "learned as text" in said(encoded)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "llama3_1"])
def test_calls_and_results_between_tags_are_rendered_as_a_server_passes_them(name):
    tokenizer = published(name)
    tagged = [user("Q"), assistant(CALL_TEXT), {"role": "tool", "content": "<tool_response>\n3\n</tool_response>"}]
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    parsed = [user("Q"), assistant("", tool_calls=calls), {"role": "tool", "content": "3"}]

    encoded = encode(tokenizer, Conversation([*tagged, assistant("A")], TOOLS))

    assert last_answer(tokenizer, encoded)[0] == served(tokenizer, parsed, TOOLS)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "smollm2"])
def test_a_hermes_row_has_its_tools_and_each_result_once(name):
    results = "<tool_response>\n3\n</tool_response>\n<tool_response>\n5\n</tool_response>\n"
    opening = system(f"Call these within <tool_call> tags: <tools>{TOOLS}</tools>")
    messages = [opening, user("Q"), assistant(CALL_TEXT * 2), {"role": "tool", "content": results}, assistant("A")]

    text = shown(published(name), encode(published(name), Conversation(messages, TOOLS)))[-1]

    assert (text.count("Tells the forecast"), text.count("<tool_response>"), text.count(CALL_TEXT)) == (1, 2, 2)


def test_calls_get_ids_where_the_template_needs_them():
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {}}}]
    messages = [user("Q"), assistant("", tool_calls=calls), {"role": "tool", "content": "3"}, assistant("A")]

    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_call_id + '' if m.role == 'tool' }}"
        "{% for one in m.tool_calls %}{{ one.id + one.function.name }}{{ one.function.arguments }}{% endfor %}"
        "<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )

    assert shown(small(), encode(small(), Conversation(messages), template)) == [
        "<user>Q<end><assistant>«000001000weather{}<end>»<tool>3000001000<end><assistant>«A<end>»"
    ]


def test_a_developer_message_is_the_system_message_where_the_template_has_no_such_role():
    tokenizer = published("qwen3")

    encoded = encode(tokenizer, Conversation([{"role": "developer", "content": "S"}, user("Q"), assistant("A")]))

    assert last_answer(tokenizer, encoded)[0] == served(tokenizer, [system("S"), user("Q")])


def test_a_name_that_the_template_ignores_is_reported():
    assert '"name"' in said(encode(published("qwen3"), Conversation([{**user("Q"), "name": "Ann"}, assistant("A")])))


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "gemma3", "gptoss", "phi3", "qwen3"])
def test_templated_text_gives_the_ids_of_the_template(name, bos):
    tokenizer = with_published_template(small(bos), name)
    messages = chat("Q", "A").messages

    (tokens,) = sequences(encode(tokenizer, Document(tokenizer.apply_chat_template(messages, tokenize=False))))

    assert tokens.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("answer", ["A", "A<|im_end|>", "A<|im_end|>\n"])
@pytest.mark.parametrize("is_templated", [False, True])
def test_a_templated_prompt_or_answer_is_not_templated_again(is_templated, answer):
    tokenizer = load(INSTRUCT)
    prompt = served(tokenizer, [user("Q")])

    (text,) = shown(tokenizer, encode(tokenizer, chat(prompt if is_templated else "Q", answer)))

    assert text.rstrip() == prompt + "«A<|im_end|>»"


def test_a_prompt_and_an_answer_that_were_templated_apart_are_joined():
    tokenizer = load(INSTRUCT)
    prompt = tokenizer.apply_chat_template([user("Q")], tokenize=False)

    (text,) = shown(tokenizer, encode(tokenizer, chat(prompt, "<|im_start|>assistant\nA<|im_end|>\n")))

    assert text == served(tokenizer, [user("Q")]) + "«A<|im_end|>»\n"


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_reasoning_whose_opening_tag_was_in_the_prompt_is_learned_in_the_form_of_the_template(name):
    tokenizer = published(name)
    answers = assistant("Three threes.\n</think>\n\nNine."), IN_A_FIELD

    unopened, in_a_field = (shown(tokenizer, encode(tokenizer, Conversation([user("Q"), one]))) for one in answers)

    assert unopened == in_a_field
    assert "Three threes." in unopened[0]


def test_a_templated_prompt_gets_no_system_prompt():
    tokenizer = load(INSTRUCT)
    prompt = served(tokenizer, [user("Q")])

    encoded = encode(tokenizer, chat(prompt, "A"), system_prompt="Be kind.")

    assert shown(tokenizer, encoded) == [prompt + "«A<|im_end|>»\n"]
    assert "system_prompt is not used" in said(encoded)


def test_a_templated_source_and_target_get_no_second_end_of_turn():
    tokenizer = load(INSTRUCT)
    prompt = served(tokenizer, [user("Q")])
    sides = [SourceTarget(prompt, f"{answer}<|im_end|>\n") for answer in "AB"]
    expected = [f"{prompt}«{side.target}»" for side in sides]

    assert shown(tokenizer, encode(tokenizer, sides[0])) == expected[:1]
    assert shown(tokenizer, encode(tokenizer, Pair(*sides))) == expected
    assert shown(tokenizer, encode(tokenizer, sides[0], legacy_rows=True))[0].endswith("\n<|im_end|>»")


@pytest.mark.parametrize(("score", "opening"), [("assistant", "Who?«o»"), ("all", "W«ho?o»")])
def test_marked_pieces_of_an_answer_are_masked(score, opening):
    record = chat("Who?", "one two", masked={1: (MaskedSpan("one two", 1, 4),)})

    assert shown(small(), encode(small(), record, "none", score=score)) == [opening + "ne «two</s>»"]


def test_a_marked_piece_that_the_template_rewrites_is_an_error():
    record = chat("Q", "one two", masked={1: (MaskedSpan("one two", 0, 3),)})
    template = "{% for m in messages %}{{ m.content | replace('two', '2') }}</s>{% endfor %}"

    assert "mark the whole turn" in encode(small(), record, template).error


def long_chat(seed):
    draw = random.Random(seed)
    messages = [system("S")]
    for number in range(draw.randint(32, 36)):
        messages.append(user(f"Question {number}" + draw.choice(["", " ", "\n", " é"])))
        if draw.random() < 0.2:
            messages += [call(f"City {number}"), result("wet")]
        messages.append(assistant(f"Answer {number}", **draw.choice([{}, {"reasoning_content": f"Think {number}"}])))
    return Conversation(messages, TOOLS)


def answers_with_their_contexts(encoded):
    return {
        (tokens.ids[:stop].tobytes(), start)
        for tokens in sequences(encoded)
        for is_target, start, stop in runs(tokens)
        if is_target
    }


NUMBERED = (
    "{% for m in messages %}{{ loop.index }}<{{ m.role }}>{{ m.content }}{{ m.tool_calls }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ messages | length + 1 }}<assistant>{% endif %}"
)


@pytest.mark.parametrize(("seed", "name"), [(0, "qwen3"), (1, "gptoss"), (2, "llama3_1"), (3, None)])
def test_a_long_chat_gives_what_each_of_its_answers_gives_alone(seed, name):
    tokenizer = with_published_template(load(BASE), name or "qwen3")
    record = long_chat(seed)
    if not name:  # a template whose every turn depends on the length of the history
        tokenizer.chat_template = NUMBERED
        record = replace(record, tools=None)
    template = ChatTemplate(tokenizer)
    answers = [index for index, message in enumerate(record.messages) if message["role"] == "assistant"]

    (whole,) = Encoder(template, 99_999).encode([record])

    starts = [replace(record, messages=record.messages[: index + 1]) for index in answers]
    alone = Encoder(template, 99_999, score="last").encode(starts)
    assert len(answers_with_their_contexts(whole)) == len(answers)
    assert answers_with_their_contexts(whole) == set().union(*map(answers_with_their_contexts, alone))
