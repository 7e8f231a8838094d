"""Text to ids, and spans of text to masks."""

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
ANSWER_LOST = "the template leaves nothing of an answer, so that turn is not scored"
NO_PROMPT = "an answer comes before any question, and is not scored"
THINKING_CUT = "the template cuts the <think> part out of an answer"
_CHARACTERS_A_TOKEN = 6  # generous, so that a prompt is seldom measured in vain


class Passage(NamedTuple):
    """A text, and the spans of characters in it that are scored."""

    text: str
    spans: list[Span]


@dataclass
class MaskedTexts:
    """The texts of one conversation. `cut` says that later turns were left out, since they lie beyond the limit."""

    passages: list[Passage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cut: bool = False


def mask_chat(template: ChatTemplate, chat: Conversation, score: Score, max_length: int) -> MaskedTexts:
    messages, tools = template.messages_of(chat), chat.tools or None
    wanted = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i not in chat.unscored]
    layout = MaskedTexts()
    if template.is_fallback and chat.instruction is None:
        layout.notes.append(ALPACA_FALLBACK)
    if template.spells_special_token(messages):
        layout.notes.append(SPELLS_SPECIAL_TOKEN)

    turns: dict[int, Answer] = {}
    measure_at = _CHARACTERS_A_TOKEN * max_length
    for index in wanted[-1:] if score == "last" else wanted:
        if not (turn := _scorable(template, messages[: index + 1], tools, layout.notes)):
            continue
        turns[index] = turn
        # Each turn costs a render of all before it, so stop where no later one can fit. Prompts shrink when a
        # template drops old reasoning, but the one that follows a user's message has shed all that it will.
        if turn.start > measure_at and index != wanted[-1] and messages[index - 1]["role"] == "user":
            measure_at *= 2
            if len(plain_ids(template.tokenizer, turn.text[: turn.start])) > max_length:
                layout.cut = True
                break
    if not turns:
        return layout

    layout.notes += template.omissions.of_context(messages[: max(turns)], tools)
    if score == "all":
        layout.passages = [_whole(template, messages[: max(turns) + 1] if layout.cut else messages, tools, turns)]
    else:
        layout.passages = _merged(list(turns.values()))
    return layout


def _scorable(template: ChatTemplate, messages: Messages, tools: Tools, notes: list[str]) -> Answer | None:
    """The last message's turn, unless it has nothing to teach. Adds to `notes`."""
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
    """A turn is scored inside a later one's text if that begins with it, and otherwise in a text of its own."""
    passages: list[Passage] = []
    for turn in reversed(turns):
        through_answer = turn.text[: turn.end]
        host = next((passage for passage in passages if passage.text.startswith(through_answer)), None)
        if host is None:
            host = Passage(turn.text, [])
            passages.append(host)
        host.spans.insert(0, (turn.start, turn.end))
    return passages[::-1]


def _whole(template: ChatTemplate, messages: Messages, tools: Tools, turns: dict[int, Answer]) -> Passage:
    """The conversation as one text, all of it scored but for the answers that are not among `turns`."""
    last = turns.get(len(messages) - 1)
    text = last.text if last else template.render(messages, tools)
    spans, start = [], 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index in turns or not parts(message):
            continue
        if turn := _turn(template, messages[: index + 1], tools):
            if not text.startswith(turn.text[: turn.end - len(template.answers.ending_of(message).missing)]):
                raise RowError(
                    f"message {index + 1} must not be scored, but the chat template rewrites it once the chat goes "
                    "on, so score: all cannot leave it out; use score: assistant"
                )
            spans.append((start, turn.start))
            start = turn.end
    return Passage(text, [*spans, (start, len(text))])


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
        if batch.encodings and not is_sanitized(tokenizer, text):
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
