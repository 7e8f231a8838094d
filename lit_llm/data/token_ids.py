"""What a tokenizer does with plain text: its ids, its BOS, its added tokens, and a hash of its behaviour."""

import re
from collections.abc import Iterable, Sequence

import xxhash
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import mark_control_tokens

# What a tokenizer that sanitises control tokens puts around those that a message spells.
_MARKS = re.compile("[" + mark_control_tokens("x", re.compile("x")).replace("x", "") + "]")


def plain_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids that `apply_chat_template` gives a text that it has rendered."""
    options = {"sanitize_control_tokens": True} if is_sanitized(tokenizer, text) else {}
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


def is_sanitized(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    return tokenizer.sanitize_control_tokens and bool(_MARKS.search(text))
