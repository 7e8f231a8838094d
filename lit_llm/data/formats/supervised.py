"""The readers of rows for SFT. Each takes its format's required cells in order, and its optional ones by name."""

from lit_llm.data.formats.cells import ABSENT, Cell
from lit_llm.data.formats.messages import Roles, read_turns, say
from lit_llm.data.formats.prompts import answered, ask, conversation, read_history, read_prompt
from lit_llm.data.records import Conversation, Document, SourceTarget


def read_chat(roles: Roles, messages: Cell, *, system: Cell = ABSENT, tools: Cell = ABSENT) -> Conversation:
    return conversation([], read_turns(messages, roles), system, tools)


def read_alpaca(
    roles: Roles,
    instruction: Cell,
    output: Cell,
    *,
    input: Cell = ABSENT,
    history: Cell = ABSENT,
    system: Cell = ABSENT,
    tools: Cell = ABSENT,
) -> Conversation:
    parts = instruction.text, input.text
    turns = [*read_history(history, roles), ask(*parts), say("assistant", output.text)]
    return conversation([], turns, system, tools, parts)


def read_prompt_completion(
    roles: Roles, prompt: Cell, completion: Cell, *, history: Cell = ABSENT, system: Cell = ABSENT, tools: Cell = ABSENT
) -> Conversation:
    turns = read_history(history, roles) + read_prompt(prompt, roles)
    return conversation(*answered(turns, completion, roles), system, tools)


def read_source_target(roles: Roles, source: Cell, target: Cell) -> SourceTarget:
    return SourceTarget(source.text, target.text)


def read_document(roles: Roles, text: Cell) -> Document:
    return Document(text.text)
