"""Rows that can be read but should not be trained on as they are: they need media, are labelled bad, or ask nothing."""

import re
from typing import Any

from lit_llm.data.formats.cells import Cell, as_truth, fold, is_blank, is_empty
from lit_llm.data.formats.context import RowContext
from lit_llm.data.notes import Correction
from lit_llm.data.records import Conversation, Pair, Record, SourceTarget

LABELLED_FALSE = "labelled false"
EMPTY_PROMPT = "empty prompt"

# These may be marks, or the classes of a classification task.
_UNCLEAR_YES = ("1", "1.0", "yes")
_UNCLEAR_NO = ("0", "0.0", "no")

_MEDIA_COLUMN = re.compile(r"(?:^|_)(?:image|img|audio|video)s?\d*(?:$|_)")
_MEDIA_ITSELF = re.compile(r"(?:rejected_)?(?:image|audio|video)s?(?:_?\d+)?")
_MEDIA_TAG = re.compile(r"<\|?(?:image|img|audio|video)[\d_ ]*\|?>")
_MEDIA_PATH = re.compile(r"<(img|audio|video)>[^<>\n]+\.\w{3,4}</\1>")  # Qwen-VL's and Qwen-Audio's


def may_hold_media(column: str) -> bool:
    return bool(_MEDIA_COLUMN.search(fold(column)))


def screen_media(record: Record, cell: Cell, row: RowContext) -> None:
    """A column such as `images` is media. One such as `image_url` is, if the text has a tag such as `<image>`."""
    if is_empty(cell.value):
        return
    is_decodable = isinstance(cell.value, dict) and "bytes" in cell.value  # an Image or Audio of `datasets`
    if is_decodable or _MEDIA_ITSELF.fullmatch(fold(cell.column)) or _MEDIA_TAG.search(repr(record)):
        row.needs_media(f'the media in "{cell.column}"')


def screen_media_paths(record: Record, row: RowContext) -> None:
    """A question may name its media in its text, as in `<img>cat.jpg</img>`."""
    chat = record.chosen if isinstance(record, Pair) else record
    for message in chat.messages if isinstance(chat, Conversation) else ():
        found = message["role"] == "user" and _MEDIA_PATH.search(message["content"])
        if found:
            row.needs_media(f"the media that it names between <{found[1]}> tags")


def are_labels(values: list[Any]) -> bool:
    """Whether a column holds only yes and no, in some spelling. With other values it holds classes."""
    return all(
        is_blank(value) or fold(str(value)) in ("true", "false", *_UNCLEAR_YES, *_UNCLEAR_NO) for value in values
    )


def screen_label(record: Record, label: Cell, row: RowContext, *, keep: bool) -> None:
    if is_blank(label.value):
        return
    is_good = as_truth(label.value)
    if is_good is None and fold(str(label.value)) in _UNCLEAR_NO and not keep:
        row.add(f'"{label.column}" is 0 or no, and the answer is learned; if that marks it as bad, write false instead')
    elif is_good is None:
        row.unused("column", [label.column])
    elif not (is_good or keep) and _has_answer(record) and row.corrects(Correction.LABELS):
        row.drop(
            LABELLED_FALSE,
            f'"{label.column}" is false, which marks the answer as bad, so the row is dropped. KTOModule with '
            "FeedbackData learns from such rows; to learn them as good answers, give the source keep_undesirable: true",
        )


def screen_prompt(record: Record, row: RowContext) -> None:
    side = record.chosen if isinstance(record, Pair) else record
    if _answers_nothing(side) and row.corrects(Correction.EMPTY_PROMPTS):
        remedy = "to keep it, give the source keep_empty_prompts: true"
        row.drop(EMPTY_PROMPT, f"the prompt is empty, so the row is dropped; {remedy}")


def _has_answer(record: Record) -> bool:
    if isinstance(record, Conversation):
        return any(_is_answer(record, index) for index in range(len(record.messages)))
    return not isinstance(record, SourceTarget) or not is_blank(record.target)


def _is_answer(chat: Conversation, index: int) -> bool:
    message = chat.messages[index]
    says_something = not is_blank(message["content"]) or "tool_calls" in message
    return message["role"] == "assistant" and index not in chat.unscored and says_something


def _answers_nothing(record: Record) -> bool:
    """Whether an answer to be learned follows blank user messages only."""
    if isinstance(record, SourceTarget):
        return is_blank(record.source) and not is_blank(record.target)
    if not isinstance(record, Conversation):
        return False
    is_asked = None  # since the answer before
    for index, message in enumerate(record.messages):
        if message["role"] in ("user", "tool"):
            is_asked = is_asked or message["role"] == "tool" or not is_blank(message["content"])
        elif message["role"] == "assistant":
            if is_asked is False and _is_answer(record, index):
                return True
            is_asked = None
    return False
