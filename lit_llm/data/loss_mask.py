"""Text to ids, and spans of text to masks."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import mark_control_tokens

from lit_llm.batch import Tokens

Span = tuple[int, int]

# What a tokenizer that sanitises control tokens puts around those that a message spells.
_MARKS = re.compile("[" + mark_control_tokens("x", re.compile("x")).replace("x", "") + "]")


class Passage(NamedTuple):
    """A text, and the spans of characters in it that are scored."""

    text: str
    spans: list[Span]


def tokenize(tokenizer: PreTrainedTokenizerBase, passages: Sequence[Passage]) -> list[Tokens]:
    """Each passage's ids, with no token added. A token is scored if any of it lies in a span, even the first."""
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
        if batch.encodings and not _is_marked(tokenizer, text):
            offsets = batch.encodings[index].offsets
            ranges = [_by_offsets(offsets, span) for span in spans]
        else:
            ids = plain_ids(tokenizer, text)
            ranges = [_by_prefixes(tokenizer, ids, text, span) for span in spans]
        scored = np.zeros(len(ids), dtype=np.bool_)
        for first, stop in ranges:
            scored[first:stop] = True
        sequences.append(Tokens(np.array(ids, dtype=np.int32), scored))
    return sequences


def plain_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids that `apply_chat_template` gives a text that it has rendered."""
    options = {"sanitize_control_tokens": True} if _is_marked(tokenizer, text) else {}
    return tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """BOS, if the tokenizer puts it before a text."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] and first != plain_ids(tokenizer, "a")[:1] else []


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The added tokens, but for runs of white space, which some vocabularies add and which are ordinary text."""
    return {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `tokens`, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def shared_length(one: Sequence, other: Sequence) -> int:
    """How many items two sequences begin with in common."""
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash of all that decides a tokenizer's ids, wherever it was loaded from."""
    settings = [
        sorted(tokenizer.special_tokens_map.items()),
        sorted(tokenizer.added_tokens_decoder.items()),
        opening_ids(tokenizer),
        tokenizer.split_special_tokens,
        tokenizer.sanitize_control_tokens,
        tokenizer.chat_control_tokens,
    ]
    digest = xxhash.xxh3_128(repr(settings).encode())
    if tokenizer.is_fast:
        # Truncation and padding come first in the JSON. They are left over from the last call, and never apply here.
        digest.update(tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2].encode())
        return digest.hexdigest()
    options = {
        key: value
        for key, value in tokenizer.init_kwargs.items()
        if isinstance(value, bool | int) and key not in ("is_local", "local_files_only")
    }
    tables = [tokenizer.get_vocab(), getattr(tokenizer, "bpe_ranks", {}), options]
    digest.update(repr([type(tokenizer).__name__, *(sorted(table.items()) for table in tables)]).encode())
    if hasattr(tokenizer, "sp_model"):
        digest.update(tokenizer.sp_model.serialized_model_proto())
    return digest.hexdigest()


def _is_marked(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    return tokenizer.sanitize_control_tokens and bool(_MARKS.search(text))


def _past_swallowed_space(text: str, start: int, greedy: tuple[str, ...]) -> int:
    """A header token that swallows the white space after it, as Phi-3's do, is still no part of the answer."""
    return len(text) - len(text[start:].lstrip()) if text[:start].rstrip().endswith(greedy) else start


def _by_offsets(offsets: list[Span], span: Span) -> Span:
    first, stop = (bisect_right(offsets, place, key=itemgetter(1)) for place in span)
    straddles = stop < len(offsets) and offsets[stop][0] < span[1]
    return first, stop + straddles


def _by_prefixes(tokenizer: PreTrainedTokenizerBase, ids: list[int], text: str, span: Span) -> Span:
    """For want of offsets, a place in the text is where the ids of the text before it part from `ids`."""
    before, through = (plain_ids(tokenizer, text[:place]) for place in span)
    stop = shared_length(through, ids)
    return shared_length(before, ids), stop + (stop < len(through))
