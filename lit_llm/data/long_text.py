"""Where to cut a long text, so that its pieces give the tokens of the whole.

A tokenizer needs some hundred bytes for each character that it is given at once.
"""

import re
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lit_llm.data.token_ids import is_sanitized, plain_ids

PIECE_CHARACTERS = 200_000
_CONTEXT_CHARACTERS = 1000
_TRIES = 16  # of each kind of place
_WORD_END = re.compile(r"(?<=\w)\W")


class TextPiece(NamedTuple):
    """`text[start:end]`. It begins with some context, whose `overlap` tokens the piece before it has given already."""

    start: int
    end: int
    overlap: int


def cut(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[TextPiece]:
    start = 0
    overlap = 0
    is_long = len(text) > PIECE_CHARACTERS and not is_sanitized(tokenizer, text)  # its marks come in pairs
    for near in range(PIECE_CHARACTERS, len(text) - 2 * _CONTEXT_CHARACTERS, PIECE_CHARACTERS) if is_long else ():
        for place in _places(text, near):
            context_start = place - _CONTEXT_CHARACTERS
            before = plain_ids(tokenizer, text[context_start:place])
            across = plain_ids(tokenizer, text[context_start : place + _CONTEXT_CHARACTERS])
            if across[: len(before)] == before:  # No token reaches over this place, or depends on what follows it.
                yield TextPiece(start, place, overlap)
                start = context_start
                overlap = len(before)
                break
    yield TextPiece(start, len(text), overlap)


def has_more_tokens(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> bool:
    counts = (len(plain_ids(tokenizer, text[start:end])) - overlap for start, end, overlap in cut(tokenizer, text))
    return any(total > limit for total in accumulate(counts))


def _places(text: str, near: int) -> Iterator[int]:
    """The next ends of words, and then any places, for a text that has no words."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, near, near + PIECE_CHARACTERS // 2))
    return chain(islice(word_ends, _TRIES), range(near, near + _TRIES))
