"""`data.system_prompt`: reading it, and giving it to the chats that have no system message."""

import codecs
import os
import re
from dataclasses import replace
from pathlib import Path

from lit_llm.data.formats.prompts import PREAMBLE_ROLES
from lit_llm.data.records import Conversation
from lit_llm.errors import UserError, require

HAS_OWN = "system_prompt is not used, since the row has a system message of its own"
IS_TEMPLATED = "system_prompt is not used, since the prompt has been through the chat template already"
NO_CHAT = (
    "system_prompt is not used, since the row is no chat; "
    "to read a source and a target as one, give the source format: prompt_completion"
)

_FILE_NAME = re.compile(r"\S+\.(?:txt|text|md|prompt)|(?:~|\.\.?)/\S+|/\S+/\S+", re.IGNORECASE)


def read_system_prompt(given: str | Path) -> str:
    """The text of the file that `given` names, or else `given` itself."""
    path = os.path.expanduser(given)  # noqa: PTH111 (`Path` raises on `~x`, and on text that is too long for a name)
    if os.path.isfile(path):  # noqa: PTH113
        text = _read(Path(path)).strip()
        require(text, f"system_prompt: {given} is empty; write the prompt in it, or remove the setting")
        return text
    is_file_name = isinstance(given, Path) or _FILE_NAME.fullmatch(given)
    require(not is_file_name, f"system_prompt: there is no file {given} (the working folder is {Path.cwd()})")
    require(str(given).strip(), "system_prompt is empty; give it text or a file, or remove it")
    return str(given)


def _read(path: Path) -> str:
    try:
        is_utf_16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text(encoding="utf-16" if is_utf_16 else "utf-8-sig")
    except OSError as error:
        raise UserError(f"system_prompt: {path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"system_prompt: {path} is not UTF-8 text; save it as UTF-8") from None


def has_system_message(chat: Conversation) -> bool:
    return bool(chat.messages) and chat.messages[0]["role"] in PREAMBLE_ROLES


def with_system_prompt(chat: Conversation, text: str | None) -> Conversation:
    """The chat, opened by a system message of `text` unless it has one of its own."""
    if text is None or has_system_message(chat):
        return chat
    return replace(
        chat,
        messages=[{"role": "system", "content": text}, *chat.messages],
        unscored=frozenset(index + 1 for index in chat.unscored),
        masked={index + 1: spans for index, spans in chat.masked.items()},
    )
