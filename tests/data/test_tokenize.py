import copy
import datetime
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from lit_llm.batch import CHOSEN, REJECTED
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Document, Pair, SourceTarget
from lit_llm.data.tokenize import Encoder
from lit_llm.errors import UserError
from tests.data.chat.reading import BASE, chat, encode, load, sequences, shown, small

PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
REWRITING = PLAIN.replace("{{ m.content }}", "{{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}")


def outcome(record, template=PLAIN, bos=False, **settings):
    encoded = encode(small(bos), record, template, **settings)
    return encoded.dropped or (shown(small(bos), encoded), encoded.truncated)


@pytest.mark.parametrize(
    "max_length, overflow, expected",
    [
        (9, "drop", (["<user>Q<end>\n<assistant>«abc<end>»"], False)),
        (8, "drop", "too long"),
        (8, "truncate", (["<user>Q<end>\n<assistant>«abc»"], True)),
        (5, "truncate", "nothing to score within max_length"),
    ],
)
def test_a_long_chat_is_cut_with_no_false_end_or_is_dropped(max_length, overflow, expected):
    assert outcome(chat("Q", "abc"), max_length=max_length, overflow=overflow) == expected


def test_a_sequence_that_is_cut_before_its_answer_is_removed():
    assert outcome(chat("Q", "A", "R", "B"), REWRITING, max_length=10) == (
        ["<user>Q<end>\n<assistant>«!A<end>»\n"],
        True,
    )


@pytest.mark.parametrize("template", [PLAIN, REWRITING])
@pytest.mark.parametrize("score", ["assistant", "all"])
def test_turns_far_beyond_the_limit_change_nothing_and_are_not_rendered(template, score):
    short = chat(*["words"] * 8)
    long = chat(*["words"] * 400, "unread", "\ud800")
    assert outcome(long, template, max_length=40, score=score) == outcome(short, template, max_length=40, score=score)


def test_a_chat_of_many_turns_is_one_sequence_of_the_templates_ids():
    record = chat(*(f"text {number}" for number in range(60)))
    (tokens,) = sequences(encode(small(), record, PLAIN))
    assert tokens.ids.tolist() == small().apply_chat_template(record.messages, chat_template=PLAIN)["input_ids"]
    assert (tokens.ids.dtype, tokens.loss_mask.dtype) == (np.int32, np.bool_)


@pytest.mark.parametrize(
    "text, bos, windows",
    [
        ("abc", False, ["a«bc</s>»"]),
        ("abc</s>", False, ["a«bc</s>»"]),
        ("abc", True, ["<s>«abc»", "c«</s>»"]),
        ("<s>ab", True, ["<s>«ab</s>»"]),
        ("abcdefgh", False, ["a«bcd»", "d«efg»", "g«h</s>»"]),
    ],
)
def test_every_token_of_a_document_is_a_target_once(text, bos, windows):
    encoded = encode(small(bos), Document(text), max_length=4, overflow="drop")
    assert shown(small(bos), encoded) == windows
    assert (len(encoded.examples), encoded.truncated, encoded.notes) == (len(windows), False, ())


def test_a_blank_document_is_dropped():
    assert outcome(Document(" \n")) == "empty text"


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, (["<s>abcd«wxyz</s>»"], False)),
        ({"score_source": True}, (["<s>«abcdwxyz</s>»"], False)),
        ({"max_source_length": 3, "max_target_length": 5}, (["<s>ab«wxyz</s>»"], True)),
        ({"max_target_length": 3}, (["<s>abcd«wxy»"], True)),
        ({"max_target_length": 3, "overflow": "drop"}, "too long"),
        ({"max_length": 5}, "nothing to score within max_length"),
    ],
)
def test_source_and_target_are_each_cut_to_their_limit(settings, expected):
    assert outcome(SourceTarget("abcd", "wxyz"), bos=True, **settings) == expected


def test_a_token_that_merges_source_and_target_is_a_target():
    assert shown(load(BASE), encode(load(BASE), SourceTarget("Answer: ", "yes"))) == ["Answer:« yes<|endoftext|>»"]


def test_a_pair_scores_every_turn_after_its_prompt_on_both_sides():
    prompt = frozenset({1})
    pair = Pair(chat("Q", "A", "R", "B", "S", "C", unscored=prompt), chat("Q", "A", "R", "X", unscored=prompt))
    encoded = encode(small(), pair, PLAIN, score="last")
    start = "<user>Q<end>\n<assistant>A<end>\n<user>R<end>\n<assistant>"
    assert shown(small(), encoded) == [start + "«B<end>»\n<user>S<end>\n<assistant>«C<end>»\n", start + "«X<end>»\n"]
    (example,) = encode(small(), pair, REWRITING).examples
    assert [tokens.side for tokens in example.sequences] == [CHOSEN, CHOSEN, REJECTED]


@pytest.mark.parametrize(
    "chosen, rejected, settings, expected",
    [
        ("abc", "axcd", {"max_length": 7}, (["<user>Q<end>\n<assistant>«" + end for end in ("ab»", "ax»")], True)),
        ("abc", "abc", {}, "identical pair"),
        ("abc", "abc ", {"template": PLAIN.replace("m.content", "m.content | trim")}, "identical pair"),
        ("abc", "abd", {"max_length": 7}, "identical once cut"),
        ("a", "abcd", {"max_length": 7, "overflow": "drop"}, "too long"),
        ("a", "b", {"max_length": 5}, "nothing to score within max_length"),
        ("a", "", {}, "no answer"),
    ],
)
def test_both_sides_of_a_pair_share_one_status(chosen, rejected, settings, expected):
    assert outcome(Pair(chat("Q", chosen), chat("Q", rejected)), **settings) == expected


def test_each_record_of_a_chunk_gets_its_own_result():
    records = [chat("Q", "A"), chat("Q"), Document("\ud83d"), Pair(chat("Q", "A"), chat("Q", "B")), Document("ab")]
    encoder = Encoder(ChatTemplate(small(), PLAIN), 99)
    results = encoder.encode(records)
    assert [shown(small(), each) for each in results] == [shown(small(), encoder.encode([r])[0]) for r in records]
    assert [len(sequences(each)) for each in results] == [1, 0, 0, 2, 1]
    assert "half of a character" in results[2].error
    assert encoder.encode([]) == []


@pytest.mark.parametrize("settings", [{"max_length": 1}, {"max_target_length": 0}, {"score": "user"}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        encode(small(), Document("a"), **settings)


def fingerprint(tokenizer=None, *template):
    return Encoder(ChatTemplate(tokenizer or small(), *template), 99).fingerprint()


def test_the_fingerprint_covers_all_that_affects_the_ids():
    added, other_eos, sanitising = (copy.deepcopy(small()) for _ in range(3))
    added.add_tokens(["<new>"])
    other_eos.eos_token = "<end>"
    sanitising.sanitize_control_tokens = True
    encoder = Encoder(ChatTemplate(small()), 99)
    changes = {"max_length": 98, "overflow": "drop", "score": "all", "score_source": True}
    changes |= {"max_source_length": 5, "max_target_length": 5}
    fingerprints = [
        *(fingerprint(each) for each in (small(), small(True), added, other_eos, sanitising, ByT5Tokenizer())),
        *(fingerprint(None, "{{ mood }}", {"mood": mood}) for mood in ("calm", "wild")),
        *(fingerprint(None, "{{ strftime_now('%d') }}", None, datetime.date(2025, 1, day)) for day in (1, 2)),
        *(replace(encoder, **{name: value}).fingerprint() for name, value in changes.items()),
    ]
    assert len(set(fingerprints)) == len(fingerprints)


def test_the_fingerprint_ignores_an_unused_date_and_the_tokenizers_last_call():
    used = copy.deepcopy(small())
    used("some text", truncation=True, max_length=2)
    assert fingerprint(used, PLAIN, None, datetime.date(2020, 1, 1)) == fingerprint(small(), PLAIN)


@pytest.mark.exhaustive
def test_the_fingerprint_is_the_same_in_another_process():
    code = "from tests.data.test_tokenize import *; print(fingerprint(load(BASE)), fingerprint(ByT5Tokenizer()))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert printed.split() == [fingerprint(load(BASE)), fingerprint(ByT5Tokenizer())]
