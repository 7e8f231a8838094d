"""An answer as the model has to write it at inference: after the whole generation prompt, and with its reasoning."""

import re

from lit_llm.data.chat.answers import Answer
from lit_llm.data.chat.habits import ReasoningTags
from lit_llm.data.notes import RowNotes

THINKING_OFF = "reasoning with thinking off"
THINKING_OFF_NOTE = (
    "the answer has reasoning, but the prompt turns thinking off, so the row is dropped; "
    "turn thinking on in chat_template_kwargs, or remove the reasoning"
)
EMPTY_REASONING = (
    "the prompt opens reasoning and the answer has none, so the model learns to close it at once; "
    "if the template can turn thinking off, do so in chat_template_kwargs"
)
REASONING_ADDED = "the template leaves out an answer's reasoning, so it is learned between {0.opening} and {0.closing}"


def as_served(turn: Answer, lost_reasoning: str, tags: ReasoningTags, notes: RowNotes) -> Answer:
    """Joins the turn's prompt and its answer, and puts in the reasoning that the template left out of the answer."""
    prompt = turn.text[: turn.start] + turn.rest_of_prompt
    answer = _without_empty_reasoning(turn.text[turn.start : turn.end], tags)
    has_reasoning = bool(lost_reasoning) or tags.closing in answer
    if has_reasoning and tags.is_closed(prompt):
        notes.drop(THINKING_OFF, THINKING_OFF_NOTE)

    if lost_reasoning:
        notes.add(REASONING_ADDED.format(tags))
        answer = f"{tags.opening}\n{lost_reasoning}\n{tags.closing}{tags.after}{answer.lstrip()}"
    if tags.is_open(prompt) and has_reasoning:
        answer = answer.lstrip().removeprefix(tags.opening) if answer.lstrip().startswith(tags.opening) else answer
        answer = answer.lstrip() if prompt[-1].isspace() else answer
    elif tags.is_open(prompt):
        notes.add(EMPTY_REASONING)
        written = turn.text[turn.start : turn.end]
        answer = written if written.startswith(tags.closing) else tags.closing + tags.after + answer
    return Answer(prompt + answer + turn.text[turn.end :], len(prompt), len(prompt + answer), turn.notes)


def _without_empty_reasoning(answer: str, tags: ReasoningTags) -> str:
    empty = re.match(rf"\s*(?:{re.escape(tags.opening)})?\s*{re.escape(tags.closing)}\s*", answer)
    return answer[empty.end() :] if empty else answer
