"""Tokenises each word once. Most of a byte-level tokenizer's time goes to words that it has seen before."""

import json
import re
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from transformers import AddedToken, BatchEncoding, PreTrainedTokenizerBase

# A word ends before a space that follows anything but white space.
_WORD_GAP = re.compile(r" (?<=\S )")
# No match of these patterns reaches over the end of a word, and none looks behind. So words can be tokenised apart.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_ALTERNATIVES = {
    "Llama 3": [_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*"],
    "Qwen2": [_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*"],
    "Qwen3.5": [_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"],
    "Tekken": [*_CASED, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"],
    "o200k": [*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"],
}
PATTERNS = {name: "|".join([*words, r"\s*[\r\n]+|\s+(?!\S)|\s+"]) for name, words in _ALTERNATIVES.items()}
_PROBE = "A b  c\n d, 12 e. "

_MOST_BYTES = 16_000_000
_BYTES_A_WORD = 150  # beyond its text and its tokens: two objects and a slot
_MOST_NEW = 0.5  # With a larger share of the characters in new words, tokenising the texts whole is faster.
_TOKEN_BYTES = 16


class TextTokens(NamedTuple):
    ids: Any  # [tokens] a list or an array
    offsets: Any  # [tokens, 2] each token's characters, likewise; None if the tokenizer does not tell them


class WordCache:
    """Gives the ids and offsets that the tokenizer gives for whole texts, with no token added."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._known: dict[str, bytes] = {}  # each word, without the space before it, and its `_packed` tokens
        self._bytes = 0
        self.applies = _splits_at_words(tokenizer) and self._agrees(_PROBE)

    def encode(self, texts: Sequence[str]) -> list[TextTokens]:
        found = self._by_words(texts, _MOST_NEW) if self.applies else None
        if found:
            return found
        batch = self._call(texts)
        offsets = (encoding.offsets for encoding in batch.encodings) if batch.encodings else [None] * len(texts)
        return list(map(TextTokens, batch["input_ids"], offsets))

    def _by_words(self, texts: Sequence[str], most_new: float) -> list[TextTokens] | None:
        known = self._known  # another thread may start a new table
        split = [_WORD_GAP.split(text) for text in texts]
        # A text's first word has no space before it, and white space at its end would join that of a next word.
        firsts = list({words[0] for words in split})
        inner = set(chain.from_iterable(words[1:-1] for words in split)).difference(known)
        lasts = {words[-1] for words in split if len(words) > 1}.difference(known, inner)
        new = [*inner, *lasts]
        if sum(map(len, firsts + new)) > most_new * sum(map(len, texts)):
            return None
        alone = [" " + word for word in lasts] + firsts
        packed = self._packed([[" " + word for word in inner], *([word] for word in alone)])
        known.update(zip(new, packed, strict=False))
        of_first = dict(zip(firsts, packed[len(new) :], strict=True))
        self._bytes += sum(map(len, new)) + sum(map(len, packed[: len(new)])) + _BYTES_A_WORD * len(new)
        if self._bytes > _MOST_BYTES:
            self._known = {}
            self._bytes = 0
        if any(word and not tokens for word, tokens in of_first.items()):  # of bytes that the vocabulary lacks
            return None
        return _unpacked([of_first[words[0]] + b"".join(map(known.__getitem__, words[1:])) for words in split])

    def _packed(self, groups: list[list[str]]) -> list[bytes]:
        """For each word, four numbers a token: its id, start and end, and on the last token the word's length.

        The words of a group are tokenised as one text, which costs far less than a call for each.
        """
        texts = ["".join(words) for words in groups]
        batch = self._call(texts)
        ids = np.fromiter(chain.from_iterable(batch["input_ids"]), np.int32)
        pairs = chain.from_iterable(encoding.offsets for encoding in batch.encodings)
        offsets = np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2)
        text_starts = np.cumsum([0, *map(len, texts[:-1])])
        offsets += np.repeat(text_starts, list(map(len, batch["input_ids"])))[:, None]

        word_bounds = np.cumsum([0, *map(len, chain.from_iterable(groups))])
        token_bounds = offsets[:, 1].searchsorted(word_bounds, side="right")
        counts = np.diff(token_bounds)
        tokens = np.zeros((len(ids), 4), np.int32)
        tokens[:, 0] = ids
        tokens[:, 1:3] = offsets - np.repeat(word_bounds[:-1], counts)[:, None]
        tokens[token_bounds[1:][counts > 0] - 1, 3] = np.diff(word_bounds)[counts > 0]
        content = tokens.tobytes()
        return [content[start:end] for start, end in pairwise((token_bounds * _TOKEN_BYTES).tolist())]

    def _call(self, texts: Sequence[str]) -> BatchEncoding:
        return self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )

    def _agrees(self, text: str) -> bool:
        """A subclass may change a text in Python, which its parts do not show."""
        found = self._by_words([text], most_new=1) or []
        [whole] = self._call([text]).encodings
        return [(one.ids.tolist(), list(map(tuple, one.offsets))) for one in found] == [(whole.ids, whole.offsets)]


def _unpacked(texts: list[bytes]) -> list[TextTokens]:
    """Each text's tokens, from those of its words in a row."""
    tokens = np.frombuffer(b"".join(texts), np.int32).reshape(-1, 4)
    word_starts = np.cumulative_sum(tokens[:, 3], include_initial=True)
    bounds = list(accumulate((len(packed) // _TOKEN_BYTES for packed in texts), initial=0))
    text_starts = np.repeat(word_starts[bounds[:-1]], np.diff(bounds))
    offsets = tokens[:, 1:3] + (word_starts[:-1] - text_starts)[:, None]
    return [TextTokens(tokens[start:end, 0], offsets[start:end]) for start, end in pairwise(bounds)]


def _splits_at_words(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it follows from the tokenizer's parts that a word's tokens never depend on the words beside it."""
    if not tokenizer.is_fast:
        return False
    backend = tokenizer.backend_tokenizer
    *splitters, last = _steps(backend.pre_tokenizer, "pretokenizers") or [{"type": None}]
    return (
        type(backend.model).__name__ == "BPE"
        and not backend.model.dropout
        and all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
        and all(step["type"] == "Digits" or _is_known_pattern(step) for step in splitters)
        and last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and (last["use_regex"] or any(map(_is_known_pattern, splitters)))
        and not any(map(_spares_first_space, _steps(backend.post_processor, "processors")))
        and not any(map(_reaches_over_words, tokenizer.added_tokens_decoder.values()))
    )


def _steps(part: object, key: str) -> list[dict[str, Any]]:
    """The settings of one of a tokenizer's parts, or of each in a sequence of them."""
    if part is None:
        return []
    settings = json.loads(cast(bytes, part.__getstate__()))
    return settings.get(key, [settings])


def _spares_first_space(post_processor: dict[str, Any]) -> bool:
    """Whether it trims the spaces off all offsets but those of a text's first token."""
    return bool(post_processor.get("trim_offsets") and post_processor.get("add_prefix_space"))


def _reaches_over_words(token: AddedToken) -> bool:
    return token.rstrip or token.single_word or bool(_WORD_GAP.search(token.content))


def _is_known_pattern(step: dict[str, Any]) -> bool:
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return step["type"] == "Split" and keeps_matches and step["pattern"].get("Regex") in PATTERNS.values()
