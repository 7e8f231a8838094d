"""Records to Examples: token ids, the loss mask, and truncation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, islice
from typing import Literal, get_args

import numpy as np
import xxhash

from lit_llm.batch import CHOSEN, REJECTED, Example, Tokens
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.chat.adapting import template_for
from lit_llm.data.loss_mask import MaskedTexts, Score, has_templated_prompt, mask_chat
from lit_llm.data.notes import Correction, DroppedRow, RowNotes
from lit_llm.data.passages import Passage, tokenize, tokenize_branches
from lit_llm.data.placeholder import Placeholder, length_within
from lit_llm.data.records import (
    Conversation,
    Document,
    Pair,
    Pretokenized,
    Record,
    RecordGroup,
    Segments,
    SourceTarget,
    Undesirable,
)
from lit_llm.data.system_prompt import HAS_OWN, IS_TEMPLATED, NO_CHAT, has_system_message, with_system_prompt
from lit_llm.data.token_ids import opening_ids, tokenizer_digest
from lit_llm.data.word_cache import WordCache
from lit_llm.errors import RowError, require

Overflow = Literal["truncate", "drop"]

NO_ANSWER = "no answer"
EMPTY_TEXT = "empty text"
TOO_LONG = "too long"
NOTHING_TO_SCORE = "nothing to score within max_length"
IDENTICAL = "identical pair"
IDENTICAL_ONCE_CUT = "identical once cut"

TEMPLATED_DOCUMENT = "the text has been through the chat template already, and all of it is learned, prompts included"
_MANY_PASSAGES = 4  # from here, it repays tokenising a chat's common text once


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
        legacy_rows: Make none of the corrections since the first release.
        system_prompt: The system message of a chat that has none.
    """

    template: ChatTemplate
    max_length: int
    overflow: Overflow = "truncate"
    score: Score = "assistant"
    max_source_length: int | None = None
    max_target_length: int | None = None
    score_source: bool = False
    placeholder: Placeholder | None = None
    legacy_rows: bool = False
    system_prompt: str | None = None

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
        """One result for each record, which may have features. Their texts are tokenised together."""
        members = list(map(_members, records))
        ids = feature_ids or [None] * len(records)
        results = self._encode_each([(one, id_) for group, id_ in zip(members, ids, strict=True) for one in group])
        rows = [_combined(list(islice(results, len(group)))) for group in members]
        return [
            _as_rejected(row) if isinstance(one, Undesirable) else row for one, row in zip(records, rows, strict=True)
        ]

    def _encode_each(self, records: list[tuple[Record, str | None]]) -> Iterator[Encoded]:
        notes = [RowNotes(self.legacy_rows) for _ in records]
        drafts = [self._draft(record, own) for (record, _), own in zip(records, notes, strict=True)]
        tokenized = self._tokenized([side for draft in drafts if isinstance(draft, list) for side in draft])
        for (record, id_), draft, own in zip(records, drafts, notes, strict=True):
            if isinstance(draft, Encoded):
                result = draft
            else:
                sides = [next(tokenized) for _ in draft]
                try:
                    result = self._finished(record, sides, id_, any(side.cut for side in draft), own)
                except RowError as error:
                    result = Encoded(error=str(error))
            yield replace(result, notes=tuple(own.said)) if own.said else result

    def _tokenized(self, sides: list[MaskedTexts]) -> Iterator[list[Tokens]]:
        short = [passage for side in sides if len(side.passages) < _MANY_PASSAGES for passage in side.passages]
        sequences = iter(tokenize(self._words, short))
        for side in sides:
            if len(side.passages) < _MANY_PASSAGES:
                yield [next(sequences) for _ in side.passages]
            else:
                yield tokenize_branches(self._words, side.passages)

    def _finished(
        self, record: Record, sides: list[list[Tokens]], feature_id: str | None, cut: bool, notes: RowNotes
    ) -> Encoded:
        if self.placeholder and sides:
            sides = self.placeholder.filled(sides, feature_id)
        first = record.chosen if isinstance(record, Pair) else record
        if isinstance(first, Conversation):
            return self._within_max_length(sides, cut)
        if feature_id is not None:
            raise RowError(f'the features "{feature_id}" need a chat, or a prompt and a completion, and not bare text')
        if isinstance(record, Document):
            if self.template.templated.is_chat(record.text):
                notes.add(TEMPLATED_DOCUMENT)
            return self._windows(self._framed(record.text, sides[0][0], notes).ids)
        if isinstance(first, SourceTarget):
            both = (record.chosen, record.rejected) if isinstance(record, Pair) else (record,)
            texts = [side.source + side.target for side in both if isinstance(side, SourceTarget)]
            framed = [self._framed(text, tokens, notes) for text, (tokens,) in zip(texts, sides, strict=True)]
            return self._sources_and_targets(framed)
        tokens = self._given_tokens(record) if isinstance(record, Pretokenized) else sides[0][0]
        return self._within_max_length([[Tokens(tokens.ids, tokens.loss_mask | (self.score == "all"))]], cut=False)

    def _draft(self, record: Record, notes: RowNotes) -> list[MaskedTexts] | Encoded:
        """The texts of each side of a record, or its status if that is clear without tokenising."""
        try:
            sides = self._sides(record, notes)
            for side in sides:
                for passage in side.passages:
                    passage.text.encode()  # The tokenizer would fail the whole batch, and not say why.
        except DroppedRow as dropped:
            return Encoded(dropped=dropped.reason)
        except RowError as error:
            return Encoded(error=notes.explained(error))
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            return Encoded(error=f"the text holds {half!a}, which is half of a character; fix or remove it")
        if isinstance(record, Pair) and record.chosen == record.rejected:
            return Encoded(dropped=IDENTICAL)
        if not all(side.passages for side in sides):
            return Encoded(dropped=EMPTY_TEXT if isinstance(record, Document) else NO_ANSWER)
        return sides

    def _sides(self, record: Record, notes: RowNotes) -> list[MaskedTexts]:
        sides = (record.chosen, record.rejected) if isinstance(record, Pair) else (record,)
        chats = [side for side in sides if isinstance(side, Conversation)]
        if self.system_prompt is not None:
            chats = self._with_system_prompt(chats, notes)
        if chats:
            template = template_for(self.template, chats, notes)
            score = "assistant" if isinstance(record, Pair) else self.score
            return [mask_chat(template, chat, score, self.max_length, notes) for chat in chats]
        if isinstance(record, Segments):
            return [MaskedTexts([_passage_of(record)])]
        return [self._bare_text(side) for side in sides if isinstance(side, Document | SourceTarget)]

    def _with_system_prompt(self, chats: list[Conversation], notes: RowNotes) -> list[Conversation]:
        if not chats:
            notes.add(NO_CHAT)
        elif has_system_message(chats[0]):
            notes.add(HAS_OWN)
        elif has_templated_prompt(self.template, chats[0]):
            notes.add(IS_TEMPLATED)
            return chats
        return [with_system_prompt(chat, self.system_prompt) for chat in chats]

    def _bare_text(self, record: Document | SourceTarget) -> MaskedTexts:
        if self.template.tokenizer.eos_token_id is None:
            raise RowError("the tokenizer has no EOS token to end a text with; set eos_token")
        source = "" if isinstance(record, Document) else record.source
        target = record.text if isinstance(record, Document) else record.target
        text = source + target
        return MaskedTexts([Passage(text, [(len(source), len(text))])] if target.strip() else [])

    def _given_tokens(self, record: Pretokenized) -> Tokens:
        size = len(self.template.tokenizer)
        for id_ in record.ids:
            if not 0 <= id_ < size:
                raise RowError(f"the token id {id_} is not among the tokenizer's {size:,}; tokenise with this model's")
        return Tokens(np.array(record.ids, np.int32), np.array(record.loss_mask, np.bool_))

    @cached_property
    def _words(self) -> WordCache:
        return WordCache((self.placeholder or self.template).tokenizer)

    @cached_property
    def _bos(self) -> list[int]:
        return opening_ids(self.template.tokenizer)

    def _with_bos_and_eos(self, tokens: Tokens) -> Tokens:
        """The tokens between BOS and EOS, which is a target. Neither is doubled if the text spells it."""
        eos = [self.template.tokenizer.eos_token_id]
        before = [] if tokens.ids[:1].tolist() == self._bos else self._bos
        after = [] if tokens.ids[-1:].tolist() == eos else eos
        ids = np.concatenate([np.array(before, np.int32), tokens.ids, np.array(after, np.int32)])
        loss_mask = np.concatenate([np.zeros(len(before), np.bool_), tokens.loss_mask, np.ones(len(after), np.bool_)])
        return Tokens(ids, loss_mask)

    def _framed(self, text: str, tokens: Tokens, notes: RowNotes) -> Tokens:
        """Bare text gets BOS and EOS. Templated text has its own end of turn, and the BOS that the template writes."""
        bare = self._with_bos_and_eos(tokens)
        templated = self.template.templated
        if not templated.is_chat(text):
            return bare
        lacks_bos = templated.writes_bos and tokens.ids[:1].tolist() != self._bos
        bos = np.array(self._bos if lacks_bos else [], np.int32)
        own = Tokens(np.concatenate([bos, tokens.ids]), np.concatenate([np.zeros_like(bos, bool), tokens.loss_mask]))
        return own if len(own.ids) != len(bare.ids) and notes.corrects(Correction.TEMPLATED_TEXT) else bare

    def _windows(self, ids: np.ndarray) -> Encoded:
        # A window's first token is not a target, so windows overlap by one token.
        windows = [ids[start : start + self.max_length] for start in range(0, len(ids) - 1, self.max_length - 1)]
        examples = tuple(Example((Tokens(window, np.arange(len(window)) > 0),)) for window in windows)
        return Encoded(examples) if examples else Encoded(dropped=EMPTY_TEXT)

    def _sources_and_targets(self, sides: list[Tokens]) -> Encoded:
        limited = []
        cut = False
        for whole in sides:
            source = np.flatnonzero(~whole.loss_mask)[: self.max_source_length]
            target = np.flatnonzero(whole.loss_mask)[: self.max_target_length]
            kept = np.concatenate([source, target])
            loss_mask = whole.loss_mask[kept] | (self.score_source or self.score == "all")
            limited.append([Tokens(whole.ids[kept], loss_mask)])
            cut = cut or len(kept) < len(whole.ids)
        return self._within_max_length(limited, cut)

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


def _passage_of(record: Segments) -> Passage:
    ends = accumulate(len(text) for text, _ in record.segments)
    spans = [(end - len(text), end) for (text, is_target), end in zip(record.segments, ends, strict=True) if is_target]
    return Passage("".join(text for text, _ in record.segments), [(start, end) for start, end in spans if start < end])


def _members(record: Record) -> tuple[Record, ...]:
    if isinstance(record, Undesirable):
        return _members(record.record)
    return record.records if isinstance(record, RecordGroup) else (record,)


def _as_rejected(result: Encoded) -> Encoded:
    examples = [Example(tuple(replace(one, side=REJECTED) for one in example.sequences)) for example in result.examples]
    return replace(result, examples=tuple(examples))


def _combined(results: list[Encoded]) -> Encoded:
    """The result of a row, from those of its records. The row is dropped only if all of them are."""
    if len(results) == 1:
        return results[0]
    notes = dict.fromkeys(note for result in results for note in result.notes)
    error = next((result.error for result in results if result.error), None)
    examples = tuple(example for result in results for example in result.examples)
    reasons = [result.dropped for result in results if result.dropped]
    if error:
        return Encoded(error=error, notes=tuple(notes))
    if not examples:
        return Encoded(dropped=reasons[0] if reasons else NO_ANSWER, notes=tuple(notes))
    notes |= dict.fromkeys(f"some of the row's examples are dropped ({reason})" for reason in reasons)
    return Encoded(examples, truncated=any(result.truncated for result in results), notes=tuple(notes))


def _same(chosen: list[Tokens], rejected: list[Tokens]) -> bool:
    return [tokens.ids.tobytes() for tokens in chosen] == [tokens.ids.tobytes() for tokens in rejected]
