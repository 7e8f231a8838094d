"""Long texts reach the tokenizer in pieces. The oracle is the tokenizer on the whole text."""

import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from lit_llm.data import long_text, passages, preprocess
from lit_llm.data.passages import Passage, tokenize
from lit_llm.data.tokenize import Encoder
from lit_llm.data.word_cache import WordCache
from tests import tiny
from tests.data.preparing import prepare

PIECE = 300
WORDS = ["the ", "cat ", "don't ", "sat.", "\n\n", "  ", "12345", "猫が", "。", "<|end|>", "aaaa"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", PIECE)
    monkeypatch.setattr(long_text, "_CONTEXT_CHARACTERS", 60)
    monkeypatch.setattr(passages, "_BATCH_CHARACTERS", 2 * PIECE)


@pytest.fixture
def call_sizes(monkeypatch):
    """The characters in each call of a fast tokenizer."""
    sizes = []
    call = PreTrainedTokenizerFast.__call__

    def counted(tokenizer, text, **options):
        sizes.append(len("".join(text)))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", counted)
    return sizes


def prose(seed, words=800):
    return "".join(random.Random(seed).choices(WORDS, k=words))


def trained(kind):
    core = Tokenizer(models.BPE())
    if kind == "byte level":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:  # It adds a space before a text, and its tokens reach over words.
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.train_from_iterator([prose(0)], trainers.BpeTrainer(vocab_size=70, show_progress=False))
    core.add_special_tokens(["<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", ["byte level", "metaspace", "unsplit"])
def test_the_pieces_give_the_ids_and_the_loss_mask_of_the_whole(kind, call_sizes):
    tokenizer = trained(kind)
    for seed in range(10):
        text = prose(seed)
        ends = sorted(random.Random(seed).sample(range(len(text)), 4))
        spans = [(ends[0], ends[1]), (ends[2], ends[3])]
        whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        call_sizes.clear()

        (found,) = tokenize(WordCache(tokenizer), [Passage(text, spans)])

        assert found.ids.tolist() == whole["input_ids"]
        targets = [any(first < end and last > start for start, end in spans) for first, last in whole["offset_mapping"]]
        assert found.loss_mask.tolist() == targets
        assert max(call_sizes) < 5 * PIECE < len(text)


def test_a_tokenizer_without_offsets_gets_pieces_too():
    text = "some words, " * 200

    (found,) = tokenize(WordCache(ByT5Tokenizer()), [Passage(text, [(500, 1500)])])

    assert found.ids.tolist() == [byte + 3 for byte in text.encode()]
    assert found.loss_mask.nonzero()[0].tolist() == list(range(500, 1500))


@pytest.mark.parametrize("text", [prose(1), "ACGT" * 800], ids=["prose", "no words"])
def test_a_text_file_is_never_tokenised_whole_and_loses_nothing(text, call_sizes):
    Path("a.txt").write_text(text, encoding="utf-8")
    tokenizer = tiny.tokenizer()

    windows = prepare({"path": "a.txt", "delimiter": "~"}, tokenizer, max_length=100).splits["train"]

    ids = [id_ for index in range(len(windows)) for id_ in windows[index].sequences[0].ids[bool(index) :]]
    assert tokenizer.decode(ids).removesuffix("<|end|>") == text.strip("\n").rstrip().removesuffix("<|end|>")
    assert max(call_sizes) < 5 * PIECE


def test_long_chats_come_a_few_at_a_time_and_no_message_is_tokenised_whole(call_sizes, monkeypatch):
    monkeypatch.setattr(preprocess, "_CHUNK_CHARACTERS", 10_000)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    counts = []
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: (counts.append(len(given[1])), encode(*given))[1])
    contents = ["q", "a", "word " * 1200, "b", "q", "c"]
    chat = {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]}

    prepared = prepare(tiny.write("chats.jsonl", [chat] * 6), max_length=50)

    assert str(prepared.row_counts) == "6 rows read, 6 kept (6 truncated)"
    assert counts == [2, 2, 2]
    assert max(call_sizes) < 5 * PIECE
