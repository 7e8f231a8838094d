"""The loss mask: which characters of a rendered chat are targets, and from there, which tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_llm.batch import Tokens
from lit_llm.data.chat.answers import Answer
from lit_llm.data.chat.omissions import parts
from lit_llm.data.chat.rendering import Messages, Tools
from lit_llm.data.chat.template import ChatTemplate
from lit_llm.data.records import Conversation
from lit_llm.data.token_ids import is_sanitized, plain_ids, shared_length
from lit_llm.errors import RowError

Span = tuple[int, int]
Score = Literal["assistant", "last", "all"]

ALPACA_FALLBACK = "the model has no chat template, so the alpaca template is used"
SPELLS_SPECIAL_TOKEN = "a message spells a special token, and the model reads it as that token"
ANSWER_LOST = "the template leaves nothing of an answer, so that turn is not trained on"
NO_PROMPT = "an answer comes before any question, and is not trained on"
THINKING_CUT = "the template cuts the <think> part out of an answer"
_CHARACTERS_A_TOKEN = 6  # a high estimate, so that prompts which fit are seldom tokenised just to check


class Passage(NamedTuple):
    """A text, and the spans of characters in it that are targets."""

    text: str
    spans: list[Span]


@dataclass
class MaskedTexts:
    """The texts of one conversation. `cut` says that later turns were left out, since they lie beyond the limit."""

    passages: list[Passage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cut: bool = False


def mask_chat(template: ChatTemplate, chat: Conversation, score: Score, max_length: int) -> MaskedTexts:
    messages = template.messages_of(chat)
    tools = chat.tools or None
    wanted = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i not in chat.unscored]
    texts = MaskedTexts()
    if template.is_fallback and chat.instruction is None:
        texts.notes.append(ALPACA_FALLBACK)
    if template.spells_special_token(messages):
        texts.notes.append(SPELLS_SPECIAL_TOKEN)

    turns: dict[int, Answer] = {}
    measure_at = _CHARACTERS_A_TOKEN * max_length
    for index in wanted[-1:] if score == "last" else wanted:
        turn = _target_turn(template, messages[: index + 1], tools, texts.notes)
        if not turn:
            continue
        turns[index] = turn
        # Each turn costs a render of all before it, so stop where no later one can fit. Prompts shrink when a
        # template drops old reasoning, but a prompt that ends with a user's message shrinks no further.
        if turn.start > measure_at and index != wanted[-1] and messages[index - 1]["role"] == "user":
            measure_at *= 2
            if len(plain_ids(template.tokenizer, turn.text[: turn.start])) > max_length:
                texts.cut = True
                break
    if not turns:
        return texts

    texts.notes += template.omissions.of_context(messages[: max(turns)], tools)
    if score == "all":
        texts.passages = [_whole(template, messages[: max(turns) + 1] if texts.cut else messages, tools, turns)]
    else:
        texts.passages = _merged(list(turns.values()))
    return texts


def _target_turn(template: ChatTemplate, messages: Messages, tools: Tools, notes: list[str]) -> Answer | None:
    """The last message's turn, unless it has no target text. Adds to `notes`."""
    answer = messages[-1]
    if not parts(answer):
        return None
    turn = _turn(template, messages, tools)
    if turn is None:
        notes.append(NO_PROMPT)
        return None
    ignored, something_left = template.omissions.of_answer(messages, tools)
    notes += ignored
    written = turn.text[turn.start : turn.end]
    thought, closed, _ = answer["content"].partition("</think>")
    if closed and thought.replace("<think>", "").strip() not in written:
        notes.append(THINKING_CUT)
    ending = template.answers.ending
    if not something_left or written.strip() == (ending.closing + ending.missing).strip():
        notes.append(ANSWER_LOST)
        return None
    notes += turn.notes
    return turn


def _turn(template: ChatTemplate, messages: Messages, tools: Tools) -> Answer | None:
    if any(message["role"] == "user" for message in messages):
        return template.answers.last(messages, tools)
    # A greeting. Many templates take one as history, yet cannot prompt for it.
    if len(messages) > 1:
        with suppress(RowError):
            return template.answers.last(messages, tools)
    return None


def _merged(turns: list[Answer]) -> list[Passage]:
    """A turn shares a later turn's text if that text begins with the turn. Otherwise it gets its own text."""
    passages: list[Passage] = []
    for turn in reversed(turns):
        through_answer = turn.text[: turn.end]
        shared = next((passage for passage in passages if passage.text.startswith(through_answer)), None)
        if shared is None:
            shared = Passage(turn.text, [])
            passages.append(shared)
        shared.spans.insert(0, (turn.start, turn.end))
    return passages[::-1]


def _whole(template: ChatTemplate, messages: Messages, tools: Tools, turns: dict[int, Answer]) -> Passage:
    """The conversation as one text, all of it a target except the answers that are not among `turns`."""
    last = turns.get(len(messages) - 1)
    text = last.text if last else template.render(messages, tools)
    spans = []
    start = 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index in turns or not parts(message):
            continue
        turn = _turn(template, messages[: index + 1], tools)
        if turn:
            if not text.startswith(turn.text[: turn.end - len(template.answers.ending_of(message).missing)]):
                raise RowError(
                    f"message {index + 1} must be masked out, but the chat template rewrites it once the chat goes "
                    "on, so score: all cannot leave it out; use score: assistant"
                )
            spans.append((start, turn.start))
            start = turn.end
    return Passage(text, [*spans, (start, len(text))])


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
