"""The readers of rows for SFT. Each takes its format's required cells in order, and its optional ones by name."""

from lit_llm.data.formats.cells import Cell
from lit_llm.data.formats.messages import Roles, read_turns, say
from lit_llm.data.formats.prompts import answered, conversation, read_instruction, read_prompt
from lit_llm.data.records import Conversation, Document, SourceTarget


def read_chat(roles: Roles, messages: Cell, **optional: Cell) -> Conversation:
    return conversation([], read_turns(messages, roles), optional)


def read_alpaca(roles: Roles, instruction: Cell, output: Cell, **optional: Cell) -> Conversation:
    prompt, texts = read_instruction(instruction, optional, roles)
    return conversation([], [*prompt, say("assistant", output.text)], optional, texts)


def read_prompt_completion(roles: Roles, prompt: Cell, completion: Cell, **optional: Cell) -> Conversation:
    context, answer = answered(read_prompt(prompt, optional, roles), completion, roles)
    return conversation(context, answer, optional)


def read_source_target(roles: Roles, source: Cell, target: Cell) -> SourceTarget:
    return SourceTarget(source.text, target.text)


def read_document(roles: Roles, text: Cell) -> Document:
    return Document(text.text)
