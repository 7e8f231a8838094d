"""Brings a row's messages into the form in which this template writes each part once, and loses none of them."""

import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lit_llm.data.chat.habits import Habits
from lit_llm.data.chat.template import ChatTemplate
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.tools import read_calls
from lit_llm.data.inline_tags import CALL_TAG, END_THINK, RESULT_TAG, call_block, split_blocks, split_reasoning
from lit_llm.data.notes import Correction, RowNotes
from lit_llm.data.records import Conversation, Message
from lit_llm.errors import RowError

TOOLS_IN_SYSTEM = "the system message lists the row's tools already, so the template does not write them again"
CALLS_AS_TEXT = f"the template writes no tool calls, so they are learned as text: JSON between {CALL_TAG} tags"
NAMES_IGNORED = 'the template ignores the "name" of a message'
_THINKING_SWITCHES = ("enable_thinking", "thinking")


def template_for(template: ChatTemplate, chats: Sequence[Conversation], notes: RowNotes) -> ChatTemplate:
    """The template with the row's variables. `chats` is the row's chat, or both sides of its pair."""
    variables = chats[0].template_kwargs
    if variables:
        notes.unused("template variable", (name for name in variables if name not in template.settable))
        variables = {name: value for name, value in variables.items() if name in template.settable}
        template = template.with_variables(variables)
    if not any(map(_teaches_reasoning, chats)) or not _skips_reasoning(template.habits):
        return template
    for switch in _THINKING_SWITCHES:
        if switch in template.settable and switch not in {*variables, *template.kwargs}:
            thinking = template.with_variables({switch: True})
            if not _skips_reasoning(thinking.habits) and notes.corrects(Correction.REASONING):
                notes.add(f"the answer has reasoning, so its prompt is the template's with {switch}: true")
                return thinking
    return template


def _teaches_reasoning(chat: Conversation) -> bool:
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant" and index not in chat.unscored and reasoning_of(message):
            return True
    return False


def _skips_reasoning(habits: Habits) -> bool:
    return habits.reasoning_tags.is_closed(habits.generation_prompt)


def reasoning_of(answer: Any) -> str:
    """An answer's reasoning, from its field or from its text."""
    if answer.get("reasoning_content"):
        return answer["reasoning_content"].strip()
    reasoning, is_closed, _ = answer["content"].partition(END_THINK)
    return reasoning.replace("<think>", "").strip() if is_closed else ""


def adapted(template: ChatTemplate, chat: Conversation, notes: RowNotes) -> Conversation:
    if not chat.tools and all(map(_is_plain, chat.messages)) and not template.ends_an_answer(chat.messages):
        return chat
    habits = template.habits
    system = "".join(message["content"] for message in chat.messages if message["role"] in ("system", "developer"))
    tools = chat.tools
    if tools and _lists_all(system, tools) and notes.corrects(Correction.TOOL_TEXT):
        notes.add(TOOLS_IN_SYSTEM)
        tools = None
    # Without tools or results, tags in an answer may be its subject, and are no calls.
    uses_tools = bool(chat.tools) or any(message["role"] == "tool" for message in chat.messages)
    obeys_system = CALL_TAG in system and habits.takes_results_after_text  # which says how to write a call
    parses_calls = uses_tools and not (habits.ignores_calls or obeys_system)

    messages: list[Message] = []
    places = {}
    for index, message in enumerate(chat.messages):
        places[index] = len(messages)
        if "name" in message and message["role"] != "tool" and habits.ignores_names:
            notes.add(NAMES_IGNORED)
        if message["role"] == "assistant":
            messages.append(_adapted_answer(template, message, parses_calls, notes))
        elif message["role"] == "tool":
            messages += _unwrapped_results(message, notes) if parses_calls or habits.wraps_results else [message]
        elif message["role"] == "developer" and habits.ignores_developer and notes.corrects(Correction.DEVELOPER_ROLE):
            messages.append({**message, "role": "system"})
        else:
            messages.append(message)
    if uses_tools and not notes.legacy and habits.needs_call_ids:
        messages = _with_call_ids(messages)
    unscored = frozenset(places[index] for index in chat.unscored)
    masked = {places[index]: spans for index, spans in chat.masked.items()}
    return replace(chat, messages=messages, tools=tools, unscored=unscored, masked=masked)


def _is_plain(message: Message) -> bool:
    return len(message) == 2 and message["role"] not in ("tool", "developer") and END_THINK not in message["content"]


def _lists_all(system: str, tools: list[dict[str, Any]]) -> bool:
    names = [tool["function"].get("name") if isinstance(tool.get("function"), dict) else None for tool in tools]
    return all(re.search(rf"""["']name["']\s*:\s*["']{re.escape(str(name))}["']""", system) for name in names)


def _adapted_answer(template: ChatTemplate, answer: Message, parses_calls: bool, notes: RowNotes) -> Message:
    habits = template.habits
    answer = answer.copy()
    if template.ends_an_answer([answer]) and notes.corrects(Correction.TEMPLATED_TEXT):
        answer["content"] = answer["content"].rstrip().removesuffix(template.answers.ending.stop or "")
    if parses_calls and CALL_TAG in answer["content"] and "tool_calls" not in answer:
        _parse_calls(answer, notes)
    elif "tool_calls" in answer and habits.ignores_calls and notes.corrects(Correction.TOOL_TEXT):
        notes.add(CALLS_AS_TEXT)
        blocks = map(call_block, answer.pop("tool_calls"))
        answer["content"] = "\n".join(filter(None, [answer["content"], *blocks]))
    inline = None if "reasoning_content" in answer else split_reasoning(answer["content"])
    if inline and habits.needs_reasoning_as_field:
        reasoning, words = inline
        is_refused = words and "tool_calls" in answer and not habits.takes_words_and_reasoning_with_calls
        if not is_refused and notes.corrects(Correction.REASONING):
            answer["content"] = words
            if reasoning:
                answer["reasoning_content"] = reasoning
    return answer


def _parse_calls(answer: Message, notes: RowNotes) -> None:
    """Calls that end an answer's text become its `tool_calls`, as a server parses them. Broken ones stay text."""
    reasoning, end_think, rest = answer["content"].rpartition(END_THINK)
    words, blocks = split_blocks(rest, CALL_TAG) or (rest, [])
    with suppress(RowError):
        calls = read_calls(blocks, "a tool call", RowContext(said=notes.said))
        if calls and notes.corrects(Correction.TOOL_TEXT):
            answer["content"] = reasoning + end_think + words
            answer["tool_calls"] = calls


def _unwrapped_results(result: Message, notes: RowNotes) -> list[Message]:
    """A message for each result between tags. The template marks it as a result in its own way."""
    words, blocks = split_blocks(result["content"], RESULT_TAG) or ("", [])
    if words or not blocks:
        return [result]
    return [{**result, "content": block} for block in blocks] if notes.corrects(Correction.TOOL_TEXT) else [result]


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls that have no id, as a server would, and takes results without one to answer calls in order."""
    completed = []
    unanswered: deque[str] = deque()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"{index:06}{number:03}"} | call for number, call in enumerate(message["tool_calls"])]
            unanswered = deque(call["id"] for call in calls)
            completed.append(message | {"tool_calls": calls})
        elif message["role"] == "tool" and "tool_call_id" not in message and unanswered:
            completed.append(message | {"tool_call_id": unanswered.popleft()})
        else:
            completed.append(message)
    return completed
