"""The oracle is the tokenizer itself, on whole texts."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lit_llm.data import word_cache
from lit_llm.data.word_cache import PATTERNS, WordCache

BITS = ["the", "Cat", "'s", "'", ".", "?!", "/", "1", "2024", "é", "e\u0301", "\u0301", "猫", "😀", "<|end|>", "\x04"]
GAPS = [" "] * 8 + ["", "", "  ", "\n", " \n", "\n ", "\t", "\r\n", "\xa0", "\x1c", "\u2003"]
BYTES = ByteLevel(add_prefix_space=False)


def random_texts(seed, count):
    draw = random.Random(seed)
    pieces = (draw.choices(BITS, k=draw.randrange(30)) for _ in range(count))
    return [draw.choice(GAPS) + "".join(bit + draw.choice(GAPS) for bit in bits) for bits in pieces]


def trained(pre_tokenizer, added="<|end|>", **parts):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    for name, part in parts.items():
        setattr(core, name, part)
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator(random_texts(0, 200), trainer)
    core.add_special_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def split_by(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])


def assert_agrees(words, batches=4):
    for seed in range(batches):
        texts = [*random_texts(seed, 100), "", " ", "\x04 a"]
        expected = words.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        found = words.encode(texts[:-1]) + words.encode(texts[-1:])
        assert [list(one.ids) for one in found] == expected["input_ids"]
        assert [list(map(tuple, one.offsets)) for one in found] == expected["offset_mapping"]


@pytest.fixture(autouse=True)
def by_words_even_if_all_are_new(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_NEW", 1)


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": BYTES},
        {"pre_tokenizer": BYTES, "post_processor": processors.ByteLevel(trim_offsets=True, add_prefix_space=False)},
        {"pre_tokenizer": BYTES, "added": AddedToken("<|end|>", lstrip=True)},
        {"pre_tokenizer": Sequence([Digits(individual_digits=True), BYTES])},
        *({"pre_tokenizer": split_by(pattern), "normalizer": normalizers.NFC()} for pattern in PATTERNS.values()),
    ],
)
def test_words_give_the_ids_and_offsets_of_whole_texts(parts):
    words = WordCache(trained(**parts))

    assert words.applies
    assert_agrees(words)


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": ByteLevel(add_prefix_space=False, use_regex=False)},
        {"pre_tokenizer": Metaspace(split=False)},
        {"pre_tokenizer": split_by(r"\w+ \w+|.")},
        {"pre_tokenizer": BYTES, "normalizer": normalizers.Strip()},
        {"pre_tokenizer": BYTES, "added": AddedToken("<|end|>", rstrip=True)},
        {"pre_tokenizer": BYTES, "added": "the Cat"},
        {"pre_tokenizer": ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": BYTES, "post_processor": processors.ByteLevel(trim_offsets=True, add_prefix_space=True)},
    ],
)
def test_a_tokenizer_whose_words_depend_on_each_other_gets_whole_texts(parts):
    words = WordCache(trained(**parts))

    assert not words.applies
    assert_agrees(words, batches=1)


def test_a_known_word_is_not_tokenised_again_and_the_cache_is_bounded(monkeypatch):
    words = WordCache(trained(BYTES))
    given = []
    call = words._call
    monkeypatch.setattr(words, "_call", lambda texts: (given.extend(texts), call(texts))[1])
    text = "A cat sat on a mat"

    words.encode([text])
    given.clear()
    monkeypatch.setattr(word_cache, "_MOST_BYTES", 0)
    words.encode([text])
    assert "".join(given) == "A"

    words.encode([text])
    assert "cat" in "".join(given)
    assert_agrees(words, batches=1)


@pytest.mark.slow
def test_a_published_tokenizer_that_lacks_some_bytes_agrees():
    words = WordCache(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))

    assert words.applies
    assert_agrees(words)
