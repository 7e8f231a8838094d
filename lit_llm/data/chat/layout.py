"""A conversation as the fewest texts in which every scored answer has its inference-time context."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from lit_llm.data.chat.omissions import parts
from lit_llm.data.chat.rendering import Messages, Tools
from lit_llm.data.chat.template import ChatTemplate
from lit_llm.data.chat.turns import Turn
from lit_llm.data.loss_mask import Passage, plain_ids
from lit_llm.data.records import Conversation
from lit_llm.errors import RowError

Score = Literal["assistant", "last", "all"]

ALPACA_FALLBACK = "the model has no chat template, so the alpaca template is used"
SPELLS_SPECIAL_TOKEN = "a message spells a special token, and the model reads it as that token"
ANSWER_LOST = "the template leaves nothing of an answer, so that turn is not scored"
NO_PROMPT = "an answer comes before any question, and is not scored"
THINKING_CUT = "the template cuts the <think> part out of an answer"
_CHARACTERS_A_TOKEN = 6  # generous, so that a prompt is seldom measured in vain


@dataclass
class Layout:
    """The texts of one conversation. `cut` says that later turns were left out, since they lie beyond the limit."""

    passages: list[Passage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cut: bool = False


def lay_out(template: ChatTemplate, chat: Conversation, score: Score, max_length: int) -> Layout:
    messages, tools = template.messages_of(chat), chat.tools or None
    wanted = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i not in chat.unscored]
    layout = Layout()
    if template.is_fallback and chat.instruction is None:
        layout.notes.append(ALPACA_FALLBACK)
    if template.spells_special_token(messages):
        layout.notes.append(SPELLS_SPECIAL_TOKEN)

    turns: dict[int, Turn] = {}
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


def _scorable(template: ChatTemplate, messages: Messages, tools: Tools, notes: list[str]) -> Turn | None:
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
    ending = template.turns.ending
    if not something_left or written.strip() == (ending.closing + ending.missing).strip():
        notes.append(ANSWER_LOST)
        return None
    notes += turn.notes
    return turn


def _turn(template: ChatTemplate, messages: Messages, tools: Tools) -> Turn | None:
    if any(message["role"] == "user" for message in messages):
        return template.turns.last(messages, tools)
    # A greeting. Many templates take one as history, yet cannot prompt for it.
    if len(messages) > 1:
        with suppress(RowError):
            return template.turns.last(messages, tools)
    return None


def _merged(turns: list[Turn]) -> list[Passage]:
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


def _whole(template: ChatTemplate, messages: Messages, tools: Tools, turns: dict[int, Turn]) -> Passage:
    """The conversation as one text, all of it scored but for the answers that are not among `turns`."""
    last = turns.get(len(messages) - 1)
    text = last.text if last else template.render(messages, tools)
    spans, start = [], 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index in turns or not parts(message):
            continue
        if turn := _turn(template, messages[: index + 1], tools):
            if not text.startswith(turn.text[: turn.end - len(template.turns.ending_of(message).missing)]):
                raise RowError(
                    f"message {index + 1} must not be scored, but the chat template rewrites it once the chat goes "
                    "on, so score: all cannot leave it out; use score: assistant"
                )
            spans.append((start, turn.start))
            start = turn.end
    return Passage(text, [*spans, (start, len(text))])
