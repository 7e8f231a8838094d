"""Records to Examples: token ids, the loss mask, and truncation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import xxhash

from lit_llm.batch import CHOSEN, REJECTED, Example, Tokens
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.loss_mask import MaskedTexts, Passage, Score, mask_chat, tokenize
from lit_llm.data.placeholder import Placeholder, length_within
from lit_llm.data.records import Conversation, Document, Pair, Record
from lit_llm.data.token_ids import opening_ids, tokenizer_digest
from lit_llm.errors import RowError, require

Overflow = Literal["truncate", "drop"]

NO_ANSWER = "no answer"
EMPTY_TEXT = "empty text"
TOO_LONG = "too long"
NOTHING_TO_SCORE = "nothing to score within max_length"
IDENTICAL = "identical pair"
IDENTICAL_ONCE_CUT = "identical once cut"


@dataclass(frozen=True)
class Encoded:
    """What became of one record.

    Attributes:
        examples: One, or a document's windows. Empty if the record is dropped or in error.
        dropped: Why the record is not trained on, in a few fixed words.
        truncated: Target tokens, or tokens of a `SourceTarget`'s source, were cut.
        error: Why the record cannot be encoded, and the remedy.
        notes: Fixed sentences on what the user may not expect.
    """

    examples: tuple[Example, ...] = ()
    dropped: str | None = None
    truncated: bool = False
    error: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Encoder:
    """Turns records into examples.

    Attributes:
        template: The chat template, with its tokenizer.
        max_length: The most tokens in a sequence.
        overflow: What to do with a longer row. Documents are cut into windows either way.
        score: Which tokens of a chat are targets (the loss mask). In a pair, all answers are.
        max_source_length: The most tokens of a source, with its BOS.
        max_target_length: The most tokens of a target, with its EOS.
        score_source: Put the source's tokens in the loss mask too.
        placeholder: Inserts the rows' features, if the run has any.
    """

    template: ChatTemplate
    max_length: int
    overflow: Overflow = "truncate"
    score: Score = "assistant"
    max_source_length: int | None = None
    max_target_length: int | None = None
    score_source: bool = False
    placeholder: Placeholder | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_length", 2), ("max_source_length", 1), ("max_target_length", 1)):
            value = getattr(self, name)
            require(value is None or value >= least, f"{name} is {value}; it must be at least {least}")
        for name, choices in (("overflow", get_args(Overflow)), ("score", get_args(Score))):
            value = getattr(self, name)
            require(value in choices, f"{name} is {value!r}; it must be one of {', '.join(choices)}")

    def fingerprint(self) -> str:
        """A hash of everything, apart from the records, that affects what `encode` returns."""
        template = self.template
        settings = [
            getattr(self, field.name) for field in fields(self) if field.name not in ("template", "placeholder")
        ]
        settings += self.placeholder.fingerprint() if self.placeholder else []
        chat = [template.text, template.is_fallback, template.date if template.uses_date else None]
        return xxhash.xxh3_128_hexdigest(repr([tokenizer_digest(template.tokenizer), chat, settings]).encode())

    def encode(self, records: Sequence[Record], feature_ids: Sequence[str | None] = ()) -> list[Encoded]:
        """One result for each record, which may have features. All their texts go to the tokenizer in one call."""
        drafts = [self._draft(record) for record in records]
        passages = [
            passage for draft in drafts if isinstance(draft, list) for side in draft for passage in side.passages
        ]
        sequences = iter(tokenize((self.placeholder or self.template).tokenizer, passages))
        results = []
        for record, draft, id_ in zip(records, drafts, feature_ids or [None] * len(records), strict=True):
            if isinstance(draft, Encoded):
                results.append(draft)
                continue
            sides = [[next(sequences) for _ in side.passages] for side in draft]
            try:
                result = self._finished(record, sides, id_, cut=any(side.cut for side in draft))
            except RowError as error:
                result = Encoded(error=str(error))
            notes = _notes(draft)
            results.append(replace(result, notes=notes) if notes else result)
        return results

    def _finished(self, record: Record, sides: list[list[Tokens]], feature_id: str | None, cut: bool) -> Encoded:
        if self.placeholder:
            sides = self.placeholder.filled(sides, feature_id)
        if isinstance(record, Conversation | Pair):
            return self._within_max_length(sides, cut)
        if feature_id is not None:
            raise RowError(f'the features "{feature_id}" need a chat, or a prompt and a completion, and not bare text')
        return self._windows(sides[0][0]) if isinstance(record, Document) else self._source_and_target(sides[0][0])

    def _draft(self, record: Record) -> list[MaskedTexts] | Encoded:
        """The texts of each side of a record, or its status if that is clear without tokenising."""
        try:
            sides = self._sides(record)
            for side in sides:
                for passage in side.passages:
                    passage.text.encode()  # The tokenizer would fail the whole batch, and not say why.
        except RowError as error:
            return Encoded(error=str(error))
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            return Encoded(error=f"the text holds {half!a}, which is half of a character; fix or remove it")
        if isinstance(record, Pair) and record.chosen == record.rejected:
            return Encoded(dropped=IDENTICAL)
        if not all(side.passages for side in sides):
            return Encoded(dropped=EMPTY_TEXT if isinstance(record, Document) else NO_ANSWER, notes=_notes(sides))
        return sides

    def _sides(self, record: Record) -> list[MaskedTexts]:
        if isinstance(record, Conversation):
            return [mask_chat(self.template, record, self.score, self.max_length)]
        if isinstance(record, Pair):
            chats = record.chosen, record.rejected
            return [mask_chat(self.template, chat, "assistant", self.max_length) for chat in chats]
        if self.template.tokenizer.eos_token_id is None:
            raise RowError("the tokenizer has no EOS token to end a text with; set eos_token")
        source = "" if isinstance(record, Document) else record.source
        target = record.text if isinstance(record, Document) else record.target
        text = source + target
        return [MaskedTexts([Passage(text, [(len(source), len(text))])] if target.strip() else [])]

    @cached_property
    def _bos(self) -> list[int]:
        return opening_ids(self.template.tokenizer)

    def _with_bos_and_eos(self, tokens: Tokens) -> Tokens:
        """The tokens between BOS and EOS, which is a target. Neither is doubled if the text spells it."""
        eos = [self.template.tokenizer.eos_token_id]
        before = [] if tokens.ids[:1].tolist() == self._bos else self._bos
        after = [] if tokens.ids[-1:].tolist() == eos else eos
        ids = np.concatenate([before, tokens.ids, after]).astype(np.int32)
        loss_mask = np.concatenate([[False] * len(before), tokens.loss_mask, [True] * len(after)]).astype(np.bool_)
        return Tokens(ids, loss_mask)

    def _windows(self, tokens: Tokens) -> Encoded:
        ids = self._with_bos_and_eos(tokens).ids
        # A window's first token is not a target, so windows overlap by one token.
        windows = [ids[start : start + self.max_length] for start in range(0, len(ids) - 1, self.max_length - 1)]
        examples = tuple(Example((Tokens(window, np.arange(len(window)) > 0),)) for window in windows)
        return Encoded(examples) if examples else Encoded(dropped=EMPTY_TEXT)

    def _source_and_target(self, tokens: Tokens) -> Encoded:
        whole = self._with_bos_and_eos(tokens)
        source = np.flatnonzero(~whole.loss_mask)[: self.max_source_length]
        target = np.flatnonzero(whole.loss_mask)[: self.max_target_length]
        kept = np.concatenate([source, target])
        loss_mask = whole.loss_mask[kept] | (self.score_source or self.score == "all")
        return self._within_max_length([[Tokens(whole.ids[kept], loss_mask)]], cut=len(kept) < len(whole.ids))

    def _within_max_length(self, sides: list[list[Tokens]], cut: bool) -> Encoded:
        """One example of these sequences, within `max_length`. `cut` says that they have lost tokens already."""
        is_pair = len(sides) == 2
        if is_pair and not cut and _same(*sides):
            return Encoded(dropped=IDENTICAL)
        # Cutting only after the last target token, such as a final newline, does not count as truncation.
        cut = cut or any(tokens.loss_mask[self.max_length :].any() for side in sides for tokens in side)
        if cut and self.overflow == "drop":
            return Encoded(dropped=TOO_LONG)
        kept = [self._truncate(sequences, side) for sequences, side in zip(sides, (CHOSEN, REJECTED), strict=False)]
        if not all(kept):
            return Encoded(dropped=NOTHING_TO_SCORE if cut else NO_ANSWER)
        if is_pair and cut and _same(*kept):
            return Encoded(dropped=IDENTICAL_ONCE_CUT)
        return Encoded((Example(tuple(tokens for side in kept for tokens in side)),), truncated=cut)

    def _truncate(self, sequences: list[Tokens], side: int) -> list[Tokens]:
        """The first `max_length` tokens of each sequence that has a target among them."""
        truncated = []
        for tokens in sequences:
            length = length_within(tokens.ids, self.max_length)
            loss_mask = tokens.loss_mask[:length].copy()
            loss_mask[:1] = False
            if loss_mask.any():
                truncated.append(Tokens(tokens.ids[:length], loss_mask, side))
        return truncated


def _notes(sides: list[MaskedTexts]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(note for side in sides for note in side.notes))


def _same(chosen: list[Tokens], rejected: list[Tokens]) -> bool:
    return [tokens.ids.tobytes() for tokens in chosen] == [tokens.ids.tobytes() for tokens in rejected]
