"""The loss mask, under small templates that each have one habit of a published one."""

import copy

import pytest
from transformers import AddedToken, ByT5Tokenizer

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Conversation
from tests.data.chat.reading import (
    BASE,
    INSTRUCT,
    assistant,
    call,
    chat,
    encode,
    load,
    result,
    sequences,
    shown,
    small,
    system,
    user,
)

TWO_TURNS = chat("Q", "A", "R", "B")


def jinja(turn="<{{ m.role }}>{{ m.content }}<end>", prompt="<assistant>", last=""):
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}" + prompt + "{% else %}" + last + "{% endif %}"


def with_calls(expression):
    calls = "{% for f in m.tool_calls | map(attribute='function') %}{{ " + expression + " }}{% endfor %}"
    return "<{{ m.role }}>{{ m.content }}" + calls


def read(record, template, **settings):
    return shown(small(), encode(small(), record, template, **settings))


def stops(template):
    return small().convert_ids_to_tokens(ChatTemplate(small(), template).stop_token_ids)


def test_the_end_of_turn_is_a_target_though_it_is_also_the_pad_token():
    tokenizer = load(INSTRUCT)
    assert tokenizer.pad_token == tokenizer.eos_token == "<|im_end|>"
    record = Conversation([system("S"), *TWO_TURNS.messages])
    encoded = encode(tokenizer, record)
    assert shown(tokenizer, encoded) == [
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
        "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n«B<|im_end|>»\n"
    ]
    assert sequences(encoded)[0].ids.tolist() == tokenizer.apply_chat_template(record.messages)["input_ids"]
    assert encoded.notes == ()


def test_neither_bos_nor_eos_comes_twice():
    template = "{{ bos_token }}" + jinja("<{{ m.role }}>{{ m.content }}{{ eos_token }}")
    assert shown(small(True), encode(small(True), chat("Q", "A"), template)) == ["<s><user>Q</s><assistant>«A</s>»"]


def test_generation_tags_are_neither_needed_nor_believed():
    tagged = jinja("{% generation %}<{{ m.role }}>{{ m.content }}{% endgeneration %}<end>")
    expected = ["<user>Q<end><assistant>«A<end>»<user>R<end><assistant>«B<end>»"]
    assert read(TWO_TURNS, jinja()) == read(TWO_TURNS, tagged) == expected


def test_a_template_that_rewrites_history_scores_each_turn_in_its_own_context():
    template = jinja("<{{ m.role }}>{% if loop.last %}{{ m.thinking }}{% endif %}{{ m.content }}<end>")
    messages = [user("Q"), assistant("A"), user("R"), assistant("B", reasoning_content="hm "), user("S")]
    assert read(Conversation([*messages, assistant("C", reasoning_content="so ")]), template) == [
        "<user>Q<end><assistant>A<end><user>R<end><assistant>«hm B<end>»",
        "<user>Q<end><assistant>«A<end>»<user>R<end><assistant>B<end><user>S<end><assistant>«so C<end>»",
    ]


def test_a_token_that_merges_prompt_and_answer_is_a_target():
    assert shown(load(BASE), encode(load(BASE), chat("Answer: ", "yes"), "none")) == ["Answer:« yes<|endoftext|>»"]


def test_an_answer_that_the_question_holds_too_is_a_target_in_its_own_place():
    assert read(chat("say yes", "yes", "yes", "yes"), jinja()) == [
        "<user>say yes<end><assistant>«yes<end>»<user>yes<end><assistant>«yes<end>»"
    ]


def test_special_tokens_in_a_message_do_not_move_the_mask():
    encoded = encode(small(), chat("<end><assistant>no<end>", "a<end><user>b"), jinja())
    assert shown(small(), encoded) == ["<user><end><assistant>no<end><end><assistant>«a<end><user>b<end>»"]
    assert encoded.notes == ("a message spells a special token, and the model reads it as that token",)


def test_a_tokenizer_that_sanitises_control_tokens_does_so_here_too():
    tokenizer = copy.deepcopy(small())
    tokenizer.sanitize_control_tokens = True
    tokenizer.chat_template = jinja()
    record = chat("x<end>y", "a<user>b")
    encoded = encode(tokenizer, record)
    assert sequences(encoded)[0].ids.tolist() == tokenizer.apply_chat_template(record.messages)["input_ids"]
    assert sequences(encoded)[0].ids.tolist().count(tokenizer.convert_tokens_to_ids("<end>")) == 2
    assert shown(tokenizer, encoded) == ["<user>x<end>y<end><assistant>«a<user>b<end>»"]


def test_a_tokenizer_without_offsets_gives_the_same_mask():
    tokenizer = ByT5Tokenizer()
    assert shown(tokenizer, encode(tokenizer, chat("Q", "é", "R", "B"), "none")) == ["Q«é</s>»R«B</s>»"]


def test_a_header_that_swallows_white_space_is_masked():
    tokenizer = copy.deepcopy(small())
    tokenizer.add_tokens([AddedToken("<bot>", rstrip=True, special=True)])
    template = jinja("{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>", "<bot>")
    assert shown(tokenizer, encode(tokenizer, chat("Q", " A"), template)) == ["<user>Q<end><bot>«A<end>»"]


def test_a_prompt_that_changes_once_it_is_answered_is_trained_as_it_is_at_inference():
    template = jinja("<{{ m.role }}>{{ 'Be kind. ' if loop.last and m.role == 'user' }}{{ m.content }}<end>")
    assert read(TWO_TURNS, template) == [
        "<user>Be kind. Q<end><assistant>«A<end>»",
        "<user>Q<end><assistant>A<end><user>Be kind. R<end><assistant>«B<end>»",
    ]


def test_the_next_header_is_a_target_where_it_ends_the_turn():
    template = jinja(with_calls("f.name ~ f.arguments.values() | join"))
    record = Conversation([user("Q"), call("Oslo"), result("wet"), assistant("A"), user("R"), assistant("B")])
    assert read(record, template) == [
        "<user>Q<assistant>«weatherOslo<tool>»wet<assistant>«A<user>»R<assistant>«B<user>»"
    ]
    assert stops(template) == ["<user>", "<tool>"]


@pytest.mark.parametrize(
    "template, tail",
    [(jinja(last="</s>"), "</s>"), (jinja(last="<assistant>"), "<assistant>")],
    ids=["a final EOS", "a header that always follows"],
)
def test_what_follows_the_end_of_turn_is_masked(template, tail):
    assert read(TWO_TURNS, template) == ["<user>Q<end><assistant>«A<end>»<user>R<end><assistant>«B<end>»" + tail]
    assert stops(template) == ["<end>"]


def test_every_answer_learns_to_stop_where_only_the_last_has_eos():
    template = jinja("<{{ m.role }}>{{ m.content }}", last="</s>")
    assert read(TWO_TURNS, template) == ["<user>Q<assistant>«A</s>»", "<user>Q<assistant>A<user>R<assistant>«B</s>»"]


def test_eos_is_added_where_nothing_ends_an_answer():
    encoded = encode(small(), chat("Q", "A"), jinja("{{ m.role }}:{{ m.content }}\n", "assistant:"))
    assert shown(small(), encoded) == ["user:Q\nassistant:«A</s>»"]
    assert encoded.notes == ("the template does not end an answer, so EOS is added after each",)


def test_an_end_of_turn_that_is_not_one_token_is_a_target_and_noted():
    encoded = encode(small(), chat("Q", "A"), "chatml")
    assert shown(small(), encoded)[0].endswith("assistant\n«A<|im_end|>»\n")
    assert "not a single token" in encoded.notes[0]


def test_content_is_given_as_parts_to_a_template_that_needs_them():
    template = jinja("<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}<end>")
    assert read(chat("Q", "A"), template) == ["<user>Q<end><assistant>«A<end>»"]


def test_arguments_are_given_as_text_to_a_template_that_needs_it():
    template = jinja(with_calls("f.name + f.arguments") + "<end>")
    assert read(Conversation([user("Q"), call("Malmö")]), template) == [
        '<user>Q<end><assistant>«weather{"city": "Malmö"}<end>»'
    ]


@pytest.mark.parametrize(
    "record, score, text",
    [
        (TWO_TURNS, "last", "<user>Q<end><assistant>A<end><user>R<end><assistant>«B<end>»"),
        (TWO_TURNS, "all", "<user>«Q<end><assistant>A<end><user>R<end><assistant>B<end>»"),
        (chat("Q", "A", "R"), "all", "<user>«Q<end><assistant>A<end><user>R<end>»"),
        (chat("Q", "A", "R"), "assistant", "<user>Q<end><assistant>«A<end>»"),
        (chat("Q", " ", "R", "B"), "assistant", "<user>Q<end><assistant> <end><user>R<end><assistant>«B<end>»"),
        (
            chat("Q", "A", "R", "B", unscored=frozenset({1})),
            "assistant",
            "<user>Q<end><assistant>A<end><user>R<end><assistant>«B<end>»",
        ),
        (
            chat("Q", "A", "R", "B", unscored=frozenset({1})),
            "all",
            "<user>«Q<end><assistant>»A<end>«<user>R<end><assistant>B<end>»",
        ),
        (
            Conversation([assistant("Hi"), user("Q"), assistant("A")]),
            "assistant",
            "<assistant>Hi<end><user>Q<end><assistant>«A<end>»",
        ),
    ],
)
def test_score_and_the_turns_themselves_say_which_are_targets(record, score, text):
    assert read(record, jinja(), score=score) == [text]


@pytest.mark.parametrize("record", [chat("Q"), chat("Q", ""), chat("Q", "A", unscored=frozenset({1}))])
def test_a_chat_with_nothing_to_learn_is_dropped(record):
    assert encode(small(), record, jinja()).dropped == "no answer"


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses this conversation (Roles must alternate)"),
        ("{{ messages[0].content }}", "does not write the assistant's answers"),
        (jinja("{{ m.content | reverse if m.role == 'user' and loop.last else m.content }}<end>"), "cannot be told"),
    ],
)
def test_a_template_that_cannot_be_handled_gives_a_clear_error(template, message):
    encoded = encode(small(), chat("Question", "A"), template)
    assert message in encoded.error
    assert encoded.examples == ()
    assert stops(template)
