"""Chats that are written as one text, with a speaker's name before each turn: Anthropic's HH and Glaive's."""

import json
import re
from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, glimpse
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.messages import Turn, read_turns, say
from lit_llm.data.formats.prompts import conversation
from lit_llm.data.records import Conversation
from lit_llm.errors import RowError

_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")

_GLAIVE_SPEAKER = re.compile(r"(?:\A|\s)(USER|ASSISTANT|FUNCTION RESPONSE):")
_GLAIVE_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_GLAIVE_ARGUMENTS = re.compile(r"""("arguments":\s*)'(\{.*\})'""", re.DOTALL)  # JSON between single quotes


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENING.match(value)) and "Assistant" in _SPEAKER.findall(value)


def read_transcript(prompt: Cell, side: Cell) -> list[Turn]:
    """`side` is a whole transcript, or the end of the one that `prompt` begins."""
    text = side.text if _OPENING.match(side.text) else prompt.text + side.text
    if not text.strip():
        return []
    if not _OPENING.match(text):
        raise RowError(f'"{side.column}" holds {glimpse(text)}; a transcript must begin with "Human:"')
    _, *pieces = _SPEAKER.split(text)
    speeches = zip(pieces[::2], pieces[1::2], strict=True)
    return [say("user" if speaker == "Human" else "assistant", words) for speaker, words in speeches]


def is_glaive(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("USER:")


def read_glaive(row: RowContext, chat: Cell, system: Cell = ABSENT) -> Conversation:
    before, *pieces = _GLAIVE_SPEAKER.split(chat.text)
    if before.strip():
        raise RowError(f'"{chat.column}" holds {glimpse(chat.text)}; this kind of chat must begin with "USER:"')
    messages = []
    for speaker, speech in zip(pieces[::2], pieces[1::2], strict=True):
        words, is_call, call = speech.strip().removesuffix("<|endoftext|>").partition("<functioncall>")
        if words.strip() or not is_call:
            messages.append({"role": _GLAIVE_ROLES[speaker], "content": words.strip()})
        if is_call:
            unquoted = _GLAIVE_ARGUMENTS.sub(lambda found: found[1] + found[2].replace("\\'", "'"), call)
            messages.append({"role": "function_call", "content": unquoted.strip().removesuffix("</functioncall>")})
    words, schemas = _split_schemas(system.text.strip().removeprefix("SYSTEM:"))
    optional = {"system": Cell(system.column, words), "tools": Cell(system.column, schemas)}
    return conversation([], read_turns(Cell(chat.column, messages), row), optional, row)


def _split_schemas(system: str) -> tuple[str, list[Any]]:
    """The words of a system message, and the JSON objects that end it. Anything else stays words."""
    words = system.partition("{")[0]
    rest = system[len(words) :]
    schemas = []
    while rest:
        try:
            schema, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            return system.strip(), []
        schemas.append(schema)
        rest = rest[end:].lstrip()
    return words.strip().removesuffix(" -"), schemas
