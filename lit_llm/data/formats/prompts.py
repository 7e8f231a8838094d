"""Puts a conversation together from the columns that hold its parts: system, history, prompt and answer."""

import re
from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, Cells, as_json, as_structure, fold, glimpse, is_blank
from lit_llm.data.formats.content import read_content
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.marks import joined
from lit_llm.data.formats.messages import Turn, read_text_or_turns, read_turns, say
from lit_llm.data.formats.tools import read_schemas
from lit_llm.data.notes import Correction
from lit_llm.data.records import Conversation
from lit_llm.data.token_ids import shared_length
from lit_llm.errors import RowError

PREAMBLE_ROLES = ("system", "developer")
TEMPLATE_VARIABLES = ("enable_thinking", "reasoning_effort")  # which may be columns of their own
# A "reasoning" column that holds one of these says how the answer was made, as in Nemotron's sets.
_REASONING_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
_SPELLS_PARTS = re.compile(
    r"""(\{ (["']role["']:\s*["']\w*["'],\s*)? ["']parts["']:\s*)?  # Vertex's message around them
    \[\{ (["']type["']:\s*["']text["'],\s*)? ["']text["']""",
    re.VERBOSE,
)


def read_prompt(prompt: Cell, optional: Cells, row: RowContext) -> list[Turn]:
    return read_history(optional, row) + read_text_or_turns(prompt, "user", row)


def read_instruction(instruction: Cell, optional: Cells, row: RowContext) -> tuple[list[Turn], tuple[str, str]]:
    """The prompt of an Alpaca row, and the two texts that its last message joins."""
    texts = instruction.text, optional.get("input", ABSENT).text
    return [*read_history(optional, row), say("user", "\n\n".join(filter(None, texts)))], texts


def read_history(optional: Cells, row: RowContext) -> list[Turn]:
    """Earlier exchanges, as `[question, answer]` lists or as messages."""
    history = optional.get("history", ABSENT)
    exchanges = as_structure(history.value, f'"{history.column}"') if history.value else None
    if not exchanges:
        return []
    if isinstance(exchanges, list) and isinstance(exchanges[0], dict):
        return read_turns(Cell(history.column, exchanges), row)
    if not isinstance(exchanges, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in exchanges):
        raise RowError(f'"{history.column}" holds {glimpse(exchanges)}; write it as [[question, answer], ...]')
    turns = []
    for exchange in exchanges:
        for role, text in zip(("user", "assistant"), exchange, strict=True):
            row.require_finite(text, f'"{history.column}"')
            turns.append(say(role, Cell(history.column, text).text))
    return turns


def answered(prompt: list[Turn], answer: Cell, row: RowContext) -> tuple[list[Turn], list[Turn]]:
    """The prompt and the turns that follow it, where `answer` either continues `prompt` or repeats it."""
    turns = read_text_or_turns(answer, "assistant", row)
    if turns[0].role in ("assistant", "tool"):
        return prompt, turns
    if shared_turns(prompt, turns) == len(prompt):
        return prompt, turns[len(prompt) :]
    if prompt[-1].role != "user":
        return prompt, turns
    # A whole conversation, beside a column that quotes its question. It may lack only the prompt's system message.
    question = prompt[-1].message["content"].strip()
    start = sum(turn.role not in PREAMBLE_ROLES for turn in prompt) - 1
    for index, turn in enumerate(turns[start:], start):
        if turn.role == "user" and question in ("", turn.message["content"].strip()):
            has_preamble = turns[0].role in PREAMBLE_ROLES
            preamble = [] if has_preamble else [turn for turn in prompt if turn.role in PREAMBLE_ROLES]
            return preamble + turns[: index + 1], turns[index + 1 :]
    raise RowError(
        f'"{answer.column}" is a whole conversation that does not hold the prompt; make them agree, or ignore the '
        f"prompt with format: implicit_preference (for SFT, columns: {{messages: {answer.column}}})"
    )


def shared_turns(one: list[Turn], other: list[Turn]) -> int:
    """How many messages two conversations have in common at their start."""
    return shared_length([turn.message for turn in one], [turn.message for turn in other])


def conversation(
    prompt: list[Turn], rest: list[Turn], optional: Cells, row: RowContext, instruction: tuple[str, str] | None = None
) -> Conversation:
    """Joins the turns, and keeps the turns of `prompt` out of the loss mask."""
    turns = prompt + (rest or [say("assistant", "")])
    context = len(prompt)
    system = optional.get("system", ABSENT)
    text = _system_text(system, row)
    if text:
        if turns[0].role not in PREAMBLE_ROLES:
            turns.insert(0, say("system", text))
            context += 1
        elif turns[0].message["content"].strip() != text.strip():
            raise RowError(
                f'"{system.column}" differs from the conversation\'s own system message; '
                'remove one, or ignore the column with columns: {system: ""}'
            )
    if "reasoning_content" in optional:
        _add_reasoning(turns[-1], optional["reasoning_content"], row)
    unscored = frozenset(
        index
        for index, turn in enumerate(turns)
        if (index < context or not turn.is_target) and turn.role == "assistant"
    )
    return Conversation(
        [turn.message for turn in turns],
        _tools(optional.get("tools", ABSENT), row),
        unscored,
        instruction,
        _template_kwargs(optional, row),
        {index: turn.masked for index, turn in enumerate(turns) if turn.masked and index not in unscored},
    )


def _system_text(system: Cell, row: RowContext) -> str:
    """Text, Bedrock's list of parts, or Vertex's message of parts. A table holds those as JSON."""
    value = system.value
    if value is None or (isinstance(value, str) and not _SPELLS_PARTS.match(value)):
        return system.text
    if isinstance(value, str):
        if not row.corrects(Correction.NEW_SHAPES):
            return system.text
        value = as_structure(value, f'"{system.column}"')
    if not isinstance(value, list | dict):
        return system.text
    row.read_new_shape()
    if isinstance(value, dict) and "parts" in value:
        row.left_over(f'"{system.column}" key', {key: value[key] for key in value if key not in ("role", "parts")})
        value = value["parts"]
    return joined(read_content(value, "system", row).text)


def _add_reasoning(answer: Turn, reasoning: Cell, row: RowContext) -> None:
    if is_blank(reasoning.value):
        return
    message = answer.message
    is_free = answer.role == "assistant" and "reasoning_content" not in message and "</think>" not in message["content"]
    is_prose = isinstance(reasoning.value, str) and reasoning.value.strip().casefold() not in _REASONING_MODES
    if is_free and is_prose:
        message["reasoning_content"] = reasoning.text
    else:
        row.unused("column", [reasoning.column])


def _tools(column: Cell, row: RowContext) -> list[dict[str, Any]] | None:
    if column.value is None and row.tools.value is None:
        return None
    in_column = read_schemas(column, row)
    in_message = read_schemas(row.tools, row)
    if in_column and in_message and in_column != in_message:
        row.unused("message key", [row.tools.column])
    return in_column or in_message


def _template_kwargs(optional: Cells, row: RowContext) -> dict[str, Any]:
    kwargs = {}
    for name in TEMPLATE_VARIABLES:
        if name in optional and not is_blank(optional[name].value):
            value = optional[name].value
            kwargs[name] = {"true": True, "false": False}.get(fold(value), value) if isinstance(value, str) else value
    if "chat_template_kwargs" in optional:
        column, value = optional["chat_template_kwargs"]
        given = as_structure(value, f'"{column}"') or {}
        if not isinstance(given, dict):
            raise RowError(f'"{column}" holds {glimpse(given)}; write it as an object of names and values')
        kwargs |= {name: value for name, value in given.items() if value is not None}
    if kwargs:
        as_json(kwargs, '"chat_template_kwargs"')
        row.corrects(Correction.TEMPLATE_KWARGS)
    return kwargs
