"""From texts with spans of target characters to token ids with a loss mask."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_llm.batch import Tokens
from lit_llm.data.long_text import TextPiece, cut
from lit_llm.data.token_ids import is_sanitized, plain_ids, shared_length
from lit_llm.data.word_cache import WordCache

Span = tuple[int, int]

_BATCH_CHARACTERS = 600_000  # which the tokenizer is given at once


class Passage(NamedTuple):
    """A text, and the spans of characters in it that are targets."""

    text: str
    spans: list[Span]


def tokenize(words: WordCache, passages: Sequence[Passage]) -> list[Tokens]:
    """Each passage's ids, with no token added. A token is a target if it overlaps a span, even the first token."""
    tokenizer = words.tokenizer
    greedy = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.rstrip)
    results: list[list[Tokens]] = [[] for _ in passages]
    for batch in _batches(tokenizer, passages):
        texts = [passages[number].text[piece.start : piece.end] for number, piece in batch]
        for (number, piece), text, (ids, offsets) in zip(batch, texts, words.encode(texts), strict=True):
            spans = _within(piece, passages[number].spans)
            if greedy:
                spans = [(_past_swallowed_space(text, start, greedy), end) for start, end in spans]
            if offsets is not None and not is_sanitized(tokenizer, text):
                ranges = [_by_offsets(offsets, span) for span in spans]
            else:
                ids = plain_ids(tokenizer, text)
                ranges = [_by_prefixes(tokenizer, ids, text, span) for span in spans]
            loss_mask = np.zeros(len(ids), dtype=np.bool_)
            for first, stop in ranges:
                loss_mask[first:stop] = True
            results[number].append(Tokens(np.array(ids[piece.overlap :], np.int32), loss_mask[piece.overlap :]))
    return list(map(_joined, results))


def _batches(tokenizer: PreTrainedTokenizerBase, passages: Sequence[Passage]) -> Iterator[list[tuple[int, TextPiece]]]:
    """The pieces of the passages, each after its passage's number, as many at a time as the tokenizer may be given."""
    batch = []
    characters = 0
    for number, passage in enumerate(passages):
        for piece in cut(tokenizer, passage.text):
            batch.append((number, piece))
            characters += piece.end - piece.start
            if characters > _BATCH_CHARACTERS:
                yield batch
                batch = []
                characters = 0
    if batch:
        yield batch


def _within(piece: TextPiece, spans: list[Span]) -> list[Span]:
    """What lies in `piece` of `spans`, counted from its start."""
    reaching = [(start, end) for start, end in spans if start <= piece.end and end >= piece.start]
    return [(max(start, piece.start) - piece.start, min(end, piece.end) - piece.start) for start, end in reaching]


def _joined(pieces: list[Tokens]) -> Tokens:
    if len(pieces) == 1:
        return pieces[0]
    return Tokens(np.concatenate([one.ids for one in pieces]), np.concatenate([one.loss_mask for one in pieces]))


def _past_swallowed_space(text: str, start: int, greedy: tuple[str, ...]) -> int:
    """A header token that swallows the white space after it, as Phi-3's do, is still no part of the answer."""
    return len(text) - len(text[start:].lstrip()) if text[:start].rstrip().endswith(greedy) else start


def _by_offsets(offsets: list[Span], span: Span) -> Span:
    first = bisect_right(offsets, span[0], key=itemgetter(1))
    stop = bisect_right(offsets, span[1], key=itemgetter(1))
    straddles_end = stop < len(offsets) and offsets[stop][0] < span[1]
    return first, stop + 1 if straddles_end else stop


def _by_prefixes(tokenizer: PreTrainedTokenizerBase, ids: list[int], text: str, span: Span) -> Span:
    """For tokenizers without offsets: a character's token is where the ids of the text before it leave `ids`."""
    before = plain_ids(tokenizer, text[: span[0]])
    through = plain_ids(tokenizer, text[: span[1]])
    stop = shared_length(through, ids)
    straddles_end = stop < len(through)
    return shared_length(before, ids), stop + 1 if straddles_end else stop


def tokenize_branches(words: WordCache, passages: Sequence[Passage]) -> list[Tokens]:
    """Like `tokenize`, for passages that begin as the last one does. That common text is tokenised only once.

    A tokenizer splits a text at its added tokens first, so the ids before such a token do not depend on what follows.
    """
    tokenizer = words.tokenizer
    trunk = passages[-1].text
    if not tokenizer.is_fast or tokenizer.split_special_tokens or tokenizer.sanitize_control_tokens:
        return tokenize(words, passages)
    (encoding,) = tokenizer([trunk[:_BATCH_CHARACTERS]], add_special_tokens=False, verbose=False).encodings
    trunk_ids = np.array(encoding.ids, dtype=np.int32)
    added = tokenizer.added_tokens_decoder
    splitting = {id_ for id_, token in added.items() if not (token.normalized or token.lstrip or token.single_word)}
    longest = max((len(token.content) for token in added.values()), default=0)
    # (characters, tokens) before each place where a passage may leave the trunk
    forks = [(0, 0)] + [
        (start, index)
        for index, (id_, (start, _)) in enumerate(zip(encoding.ids, encoding.offsets, strict=True))
        if id_ in splitting and start + longest <= _BATCH_CHARACTERS and trunk.startswith(added[id_].content, start)
    ]

    def is_too_late(fork: Span, passage: Passage) -> bool:
        characters = fork[0]
        return characters >= passage.spans[0][0] or not passage.text.startswith(trunk[: characters + longest])

    kept = []
    ends = []
    for passage in passages:
        place = bisect_left(forks, True, lo=1, key=partial(is_too_late, passage=passage))
        characters, tokens = forks[place - 1]
        kept.append(tokens)
        spans = [(start - characters, end - characters) for start, end in passage.spans]
        ends.append(Passage(passage.text[characters:], spans))
    return [
        Tokens(np.concatenate([trunk_ids[:tokens], end.ids]), np.pad(end.loss_mask, (tokens, 0)))
        for tokens, end in zip(kept, tokenize(words, ends), strict=True)
    ]
