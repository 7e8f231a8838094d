"""Reasoning, tool calls and tool results that a message spells in its text, between the tags of Qwen and Hermes."""

import json
from typing import Any

THINK = "<think>"
END_THINK = "</think>"
CALL_TAG = "<tool_call>"
RESULT_TAG = "<tool_response>"


def split_reasoning(text: str) -> tuple[str, str] | None:
    """The reasoning and the answer of a text that begins with a think block.

    A model whose prompt opens the block writes only its end, on a line of its own.
    """
    reasoning, closed, answer = text.partition(END_THINK)
    was_opened_by_prompt = THINK not in reasoning and reasoning.endswith("\n") and answer.startswith("\n")
    if not (closed and (was_opened_by_prompt or reasoning.lstrip().startswith(THINK))):
        return None
    return reasoning.lstrip().removeprefix(THINK).strip(), answer.lstrip()


def split_blocks(text: str, tag: str) -> tuple[str, list[str]] | None:
    """The words before the first `tag` and the inside of each block, unless anything else follows those words."""
    words, *pieces = text.split(tag)
    closing = tag.replace("<", "</")
    if not pieces or not all(piece.rstrip().endswith(closing) for piece in pieces):
        return None
    return words.rstrip(), [piece.rstrip().removesuffix(closing).strip() for piece in pieces]


def call_block(call: dict[str, Any]) -> str:
    return f"{CALL_TAG}\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
