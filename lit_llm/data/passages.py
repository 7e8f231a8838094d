"""From texts with spans of target characters to token ids with a loss mask."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_llm.batch import Tokens
from lit_llm.data.token_ids import is_sanitized, plain_ids, shared_length

Span = tuple[int, int]


class Passage(NamedTuple):
    """A text, and the spans of characters in it that are targets."""

    text: str
    spans: list[Span]


def tokenize(tokenizer: PreTrainedTokenizerBase, passages: Sequence[Passage]) -> list[Tokens]:
    """Each passage's ids, with no token added. A token is a target if it overlaps a span, even the first token."""
    if not passages:
        return []
    texts = [passage.text for passage in passages]
    batch = tokenizer(
        texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
    )
    greedy = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.rstrip)
    sequences = []
    for index, (text, spans) in enumerate(passages):
        ids = batch["input_ids"][index]
        if greedy:
            spans = [(_past_swallowed_space(text, start, greedy), end) for start, end in spans]
        if batch.encodings and not is_sanitized(tokenizer, text):
            offsets = batch.encodings[index].offsets
            ranges = [_by_offsets(offsets, span) for span in spans]
        else:
            ids = plain_ids(tokenizer, text)
            ranges = [_by_prefixes(tokenizer, ids, text, span) for span in spans]
        loss_mask = np.zeros(len(ids), dtype=np.bool_)
        for first, stop in ranges:
            loss_mask[first:stop] = True
        sequences.append(Tokens(np.array(ids, dtype=np.int32), loss_mask))
    return sequences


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


def tokenize_branches(tokenizer: PreTrainedTokenizerBase, passages: Sequence[Passage]) -> list[Tokens]:
    """Like `tokenize`, for passages that begin as the last one does. That common text is tokenised only once.

    A tokenizer splits a text at its added tokens first, so the ids before such a token do not depend on what follows.
    """
    trunk = passages[-1].text
    if not tokenizer.is_fast or tokenizer.split_special_tokens or tokenizer.sanitize_control_tokens:
        return tokenize(tokenizer, passages)
    (encoding,) = tokenizer([trunk], add_special_tokens=False, verbose=False).encodings
    trunk_ids = np.array(encoding.ids, dtype=np.int32)
    added = tokenizer.added_tokens_decoder
    splitting = {id_ for id_, token in added.items() if not (token.normalized or token.lstrip or token.single_word)}
    longest = max((len(token.content) for token in added.values()), default=0)
    # (characters, tokens) before each place where a passage may leave the trunk
    forks = [(0, 0)] + [
        (start, index)
        for index, (id_, (start, _)) in enumerate(zip(encoding.ids, encoding.offsets, strict=True))
        if id_ in splitting and trunk.startswith(added[id_].content, start)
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
        for tokens, end in zip(kept, tokenize(tokenizer, ends), strict=True)
    ]
