"""The loss mask of a chat: its rendered texts, and which of their characters are targets."""

from dataclasses import dataclass, field
from typing import Literal

from lit_llm.data.chat import omissions
from lit_llm.data.chat.adapting import adapted, reasoning_of
from lit_llm.data.chat.answers import Answer
from lit_llm.data.chat.long_chats import ChatAnswers
from lit_llm.data.chat.omissions import parts
from lit_llm.data.chat.rendering import Messages, Tools
from lit_llm.data.chat.serving import as_served
from lit_llm.data.chat.template import ChatTemplate
from lit_llm.data.long_text import has_more_tokens
from lit_llm.data.notes import Correction, RowNotes
from lit_llm.data.passages import Passage, Span
from lit_llm.data.records import Conversation, MaskedSpan
from lit_llm.errors import RowError

Score = Literal["assistant", "last", "all"]

LOST_PART = "the template loses a part"

ALPACA_FALLBACK = "the model has no chat template, so the alpaca template is used"
SPELLS_SPECIAL_TOKEN = "a message spells a special token, and the model reads it as that token"
ANSWER_LOST = "the template leaves nothing of an answer, so that turn is not trained on"
NO_PROMPT = "an answer comes before any question, and is not trained on"
PROMPT_DIFFERS = "the template opens an answer otherwise than its generation prompt does"
TEMPLATED_PROMPT = "the prompt has been through the chat template already, and is used as it is"
_TEMPLATE_WITH_TOOLS = "set a chat_template that writes them, such as chatml_tools"
_REMEDIES = {
    omissions.TOOLS: f'{_TEMPLATE_WITH_TOOLS}, or leave their schemas out with columns: {{tools: ""}}',
    omissions.CALLS: _TEMPLATE_WITH_TOOLS,
    omissions.SECOND_CALLS: f"give each call a turn of its own, followed by its result, or {_TEMPLATE_WITH_TOOLS}",
    omissions.WORDS: "remove that text, or set a chat_template that writes it, such as chatml_tools",
}
_ROLE_REMEDY = "map it to another role with the source's roles, or set a chat_template that writes it"
_CHARACTERS_A_TOKEN = 6  # a high estimate, so that prompts which fit are seldom tokenised just to check


@dataclass
class MaskedTexts:
    """The texts of one conversation. `cut` says that later turns were left out, since they lie beyond the limit."""

    passages: list[Passage] = field(default_factory=list)
    cut: bool = False


def mask_chat(
    template: ChatTemplate, chat: Conversation, score: Score, max_length: int, notes: RowNotes
) -> MaskedTexts:
    """Raises `DroppedRow` if the template would lose a part of the chat, and `RowError` if it cannot render it."""
    if has_templated_prompt(template, chat) and notes.corrects(Correction.TEMPLATED_TEXT):
        notes.add(TEMPLATED_PROMPT)
        return MaskedTexts([_joined_as_written(template, chat, score)])
    chat = adapted(template, chat, notes)
    messages = template.messages_of(chat)
    tools = chat.tools or None
    wanted = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i not in chat.unscored]
    wanted = wanted[-1:] if score == "last" else wanted
    answers = ChatAnswers(template.answers, messages, tools, wanted)
    texts = MaskedTexts()
    if template.is_fallback and chat.instruction is None:
        notes.add(ALPACA_FALLBACK)
    if template.spells_special_token(messages):
        notes.add(SPELLS_SPECIAL_TOKEN)

    turns: dict[int, Answer] = {}
    measure_at = _CHARACTERS_A_TOKEN * max_length
    for index in wanted:
        if not parts(messages[index]):
            continue
        turn = _target_turn(template, answers.at(index), messages[: index + 1], tools, notes)
        if not turn:
            continue
        turns[index] = turn
        # Each turn costs a render of all before it, so stop where no later one can fit. Prompts shrink when a
        # template drops old reasoning, but a prompt that ends with a user's message shrinks no further.
        if turn.start > measure_at and index != wanted[-1] and messages[index - 1]["role"] == "user":
            measure_at *= 2
            if has_more_tokens(template.tokenizer, turn.text[: turn.start], max_length):
                texts.cut = True
                break
    if not turns:
        return texts

    _require_whole(template.omissions.of_context(messages[: max(turns)], tools), notes)
    holes = {index: _holes(template, turns[index], chat, index) for index in chat.masked.keys() & turns.keys()}
    if score == "all":
        texts.passages = [_whole(template, messages[: max(turns) + 1] if texts.cut else messages, tools, turns, holes)]
    else:
        texts.passages = _merged(turns, holes)
    return texts


def has_templated_prompt(template: ChatTemplate, chat: Conversation) -> bool:
    if len(chat.messages) != 2 or not template.templated.prompt_length(*(one["content"] for one in chat.messages)):
        return False
    answer = chat.messages[1]
    return answer["role"] == "assistant" and parts(answer) == ["content"] and not (chat.tools or chat.unscored)


def _joined_as_written(template: ChatTemplate, chat: Conversation, score: Score) -> Passage:
    prompt, answer = (message["content"] for message in chat.messages)
    ending = template.answers.ending
    if not template.templated.closes_turn(answer):
        answer += ending.missing or ending.closing + ending.trailer
    text = prompt + answer
    start = template.templated.prompt_length(prompt, answer)
    return Passage(text, [(0, len(text)) if score == "all" else (start, len(text.removesuffix(ending.trailer)))])


def _target_turn(
    template: ChatTemplate, turn: Answer | None, messages: Messages, tools: Tools, notes: RowNotes
) -> Answer | None:
    """The last message's `turn` as it is learned, unless it has no target text."""
    answer = messages[-1]
    if turn is None:
        notes.add(NO_PROMPT)
        return None
    lost, something_left = template.omissions.of_answer(messages, tools)
    _require_whole([part for part in lost if part != omissions.REASONING], notes)
    written = turn.text[turn.start : turn.end]
    ending = template.answers.ending
    if not something_left or written.strip() == (ending.closing + ending.missing).strip():
        notes.add(ANSWER_LOST)
        return None
    notes.add(*turn.notes)

    if turn.rest_of_prompt and not template.habits.has_generation_prompt:
        notes.add(PROMPT_DIFFERS)
        turn = turn._replace(rest_of_prompt="")
    reasoning = reasoning_of(answer)
    is_cut = "reasoning_content" not in answer and reasoning not in written
    lost_reasoning = reasoning if is_cut or omissions.REASONING in lost else ""
    if not (lost_reasoning or turn.rest_of_prompt):
        return turn
    if notes.corrects(Correction.REASONING if lost_reasoning else Correction.GENERATION_PROMPT):
        return as_served(turn, lost_reasoning, template.habits.reasoning_tags, notes)
    notes.add(f"the template ignores {omissions.REASONING}" if lost_reasoning else PROMPT_DIFFERS)
    return turn


def _require_whole(lost: list[str], notes: RowNotes) -> None:
    """Drops the row if the template has `lost` any part of it."""
    if not lost:
        return
    if not notes.corrects(Correction.LOST_PARTS):
        notes.add(*(f"the template ignores {part}" for part in lost))
        return
    remedies = {part: _REMEDIES.get(part, _ROLE_REMEDY) for part in lost}
    notes.drop(LOST_PART, *(f"the template ignores {part}, so the row is dropped; {remedies[part]}" for part in lost))


def _holes(template: ChatTemplate, turn: Answer, chat: Conversation, index: int) -> list[Span]:
    """Where in the turn's text those pieces of message `index` lie that its marks leave out of the loss mask."""
    answer = chat.messages[index]
    written = turn.text[turn.start : turn.end].removesuffix(template.answers.ending_of(answer).closing)
    holes = []
    for span in chat.masked[index]:
        # Templates trim an answer's texts. Its reasoning comes first, and its words last or before its calls.
        trimmed = span.text.strip()
        is_last = span.text == answer["content"] and "tool_calls" not in answer
        found = written.rfind(trimmed) if is_last else written.find(trimmed)
        if found < 0:
            raise RowError(
                f"a piece of message {index + 1} must be masked out, but the chat template rewrites that message; "
                "mark the whole turn, or give its reasoning and tool calls fields of their own"
            )
        holes.append(_within(span, turn.start + found))
    return sorted(holes)


def _within(span: MaskedSpan, position: int) -> Span:
    """The span in a text that has `span.text`, trimmed, at `position`."""
    indent = len(span.text) - len(span.text.lstrip())
    length = len(span.text.strip())
    start, end = (position + min(max(place - indent, 0), length) for place in (span.start, span.end))
    return start, end


def _without(span: Span, holes: list[Span]) -> list[Span]:
    """What is left of `span` around its `holes`, which are in order."""
    starts = [span[0], *(end for _, end in holes)]
    ends = [*(start for start, _ in holes), span[1]]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]


def _merged(turns: dict[int, Answer], holes: dict[int, list[Span]]) -> list[Passage]:
    """A turn shares a later turn's text if that text begins with the turn. Otherwise it gets its own text."""
    passages: list[Passage] = []
    for index, turn in reversed(turns.items()):
        through_answer = turn.text[: turn.end]
        shared = next((passage for passage in passages if passage.text.startswith(through_answer)), None)
        if shared is None:
            shared = Passage(turn.text, [])
            passages.append(shared)
        shared.spans[:0] = (
            _without((turn.start, turn.end), holes[index]) if index in holes else [(turn.start, turn.end)]
        )
    return passages[::-1]


def _whole(
    template: ChatTemplate, messages: Messages, tools: Tools, turns: dict[int, Answer], holes: dict[int, list[Span]]
) -> Passage:
    """The conversation as one text, all of it a target except `holes` and the answers that are not among `turns`."""
    last = turns.get(len(messages) - 1)
    text = last.text if last else template.render(messages, tools)
    answers = ChatAnswers(template.answers, messages, tools, wanted=[])
    masked = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or not parts(message) or (index in turns and index not in holes):
            continue
        turn = turns.get(index) or answers.at(index)
        if turn:
            if not text.startswith(turn.text[: turn.end - len(template.answers.ending_of(message).missing)]):
                raise RowError(
                    f"message {index + 1} must be masked out, but the chat template rewrites it once the chat goes "
                    "on, so score: all cannot leave it out; use score: assistant"
                )
            masked += holes.get(index, [(turn.start, turn.end)])
    return Passage(text, _without((0, len(text)), masked))
