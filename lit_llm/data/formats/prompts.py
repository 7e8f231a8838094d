"""Puts a conversation together from the columns that hold its parts: system, history, prompt and answer."""

from lit_llm.data.formats.cells import ABSENT, Cell, Cells, as_structure, glimpse
from lit_llm.data.formats.messages import Roles, Turn, read_text_or_turns, read_turns, say
from lit_llm.data.formats.tools import read_schemas
from lit_llm.data.records import Conversation
from lit_llm.data.token_ids import shared_length
from lit_llm.errors import RowError

PREAMBLE_ROLES = ("system", "developer")


def read_prompt(prompt: Cell, optional: Cells, roles: Roles) -> list[Turn]:
    return read_history(optional, roles) + read_text_or_turns(prompt, "user", roles)


def read_instruction(instruction: Cell, optional: Cells, roles: Roles) -> tuple[list[Turn], tuple[str, str]]:
    """The prompt of an Alpaca row, and the two texts that its last message joins."""
    texts = instruction.text, optional.get("input", ABSENT).text
    return [*read_history(optional, roles), say("user", "\n\n".join(filter(None, texts)))], texts


def read_history(optional: Cells, roles: Roles) -> list[Turn]:
    """Earlier exchanges, as `[question, answer]` lists or as messages."""
    history = optional.get("history", ABSENT)
    exchanges = as_structure(history.value, f'"{history.column}"') if history.value else None
    if not exchanges:
        return []
    if isinstance(exchanges, list) and isinstance(exchanges[0], dict):
        return read_turns(Cell(history.column, exchanges), roles)
    if not isinstance(exchanges, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in exchanges):
        raise RowError(f'"{history.column}" holds {glimpse(exchanges)}; write it as [[question, answer], ...]')
    return [
        say(role, Cell(history.column, text).text)
        for exchange in exchanges
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def answered(prompt: list[Turn], answer: Cell, roles: Roles) -> tuple[list[Turn], list[Turn]]:
    """The prompt and the turns that follow it, where `answer` either continues `prompt` or repeats it."""
    turns = read_text_or_turns(answer, "assistant", roles)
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
    prompt: list[Turn], rest: list[Turn], optional: Cells, instruction: tuple[str, str] | None = None
) -> Conversation:
    """Joins the turns, and keeps the turns of `prompt` out of the loss mask."""
    turns = prompt + (rest or [say("assistant", "")])
    context = len(prompt)
    system = optional.get("system", ABSENT)
    text = system.text
    if text:
        if turns[0].role not in PREAMBLE_ROLES:
            turns.insert(0, say("system", text))
            context += 1
        elif turns[0].message["content"].strip() != text.strip():
            raise RowError(
                f'"{system.column}" differs from the conversation\'s own system message; '
                'remove one, or ignore the column with columns: {system: ""}'
            )
    unscored = frozenset(
        index
        for index, (message, is_target) in enumerate(turns)
        if (index < context or not is_target) and message["role"] == "assistant"
    )
    tools = read_schemas(optional.get("tools", ABSENT))
    return Conversation([turn.message for turn in turns], tools, unscored, instruction)
