"""The readers of rows for SFT. Each takes its format's required cells in order, and its optional ones by name."""

from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, as_fields, as_list, as_text, as_truth, glimpse, take
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.messages import Turn, read_turns, say
from lit_llm.data.formats.prompts import answered, conversation, read_instruction, read_prompt
from lit_llm.data.formats.tools import read_calls
from lit_llm.data.records import Conversation, Document, Pretokenized, RecordGroup, Segments, SourceTarget
from lit_llm.errors import RowError

_IGNORED_LABEL = -100


def read_chat(row: RowContext, messages: Cell, **optional: Cell) -> Conversation:
    return conversation([], read_turns(messages, row), optional, row)


def read_alpaca(row: RowContext, instruction: Cell, output: Cell, **optional: Cell) -> Conversation:
    prompt, texts = read_instruction(instruction, optional, row)
    return conversation([], [*prompt, say("assistant", output.text)], optional, row, texts)


def read_prompt_completion(row: RowContext, prompt: Cell, completion: Cell, **optional: Cell) -> Conversation:
    context, answer = answered(read_prompt(prompt, optional, row), completion, row)
    return conversation(context, answer, optional, row)


def read_instances(row: RowContext, instruction: Cell, instances: Cell, **optional: Cell) -> RecordGroup:
    """Self-Instruct: one instruction, with several inputs and their outputs."""
    chats = []
    for instance in as_list(instances.value, f'"{instances.column}"'):
        fields = as_fields(instance, f'"{instances.column}"')
        if "output" not in fields:
            raise RowError(f'"{instances.column}" holds {glimpse(instance)}; each instance needs an "output"')
        context = Cell("input", fields.pop("input", None))
        chats.append(read_alpaca(row, instruction, Cell("output", fields.pop("output")), input=context, **optional))
        row.left_over("key of an instance", fields)
    return RecordGroup(tuple(chats))


def read_answer_of_calls(row: RowContext, query: Cell, answers: Cell, **optional: Cell) -> Conversation:
    """xLAM: a question, and the tool calls that answer it."""
    calls = read_calls(answers.value, f'"{answers.column}"', row)
    answer = Turn({"role": "assistant", "content": "", "tool_calls": calls}) if calls else say("assistant", "")
    return conversation(read_prompt(query, optional, row), [answer], optional, row)


def read_source_target(row: RowContext, source: Cell, target: Cell) -> SourceTarget:
    return SourceTarget(source.text, target.text)


def read_document(row: RowContext, text: Cell) -> Document:
    return Document(text.text)


def read_chat_as_document(row: RowContext, messages: Cell) -> Document | Conversation:
    """ms-swift and xtuner write text for pre-training as a chat of one answer with no question."""
    turns = read_turns(messages, row)
    if is_lone_answer(turns):
        return Document(turns[-1].message["content"])
    return conversation([], turns, {}, row)


def is_lone_answer(turns: list[Turn]) -> bool:
    if not turns or turns[-1].role != "assistant" or not turns[-1].is_target or len(turns[-1].message) > 2:
        return False
    *question, answer = (turn.message["content"] for turn in turns)
    return bool(answer) and question in ([], [""])


def read_segments(row: RowContext, segments: Cell) -> Segments:
    """Axolotl's template-free rows."""
    texts = []
    for segment in as_list(segments.value, f'"{segments.column}"'):
        fields = as_fields(segment, f'"{segments.column}"')
        is_target = as_truth(fields.pop("label", None))
        if is_target is None or "text" not in fields:
            raise RowError(
                f'"{segments.column}" holds {glimpse(segment)}; write {{"text": ..., "label": true or false}}'
            )
        texts.append((as_text(take(fields, ["text"]), "a segment"), is_target))
        row.left_over("key of a segment", fields)
    return Segments(tuple(texts))


def read_token_ids(row: RowContext, input_ids: Cell, labels: Cell = ABSENT, **masks: Cell) -> Pretokenized:
    """Rows that Axolotl or TRL would take as tokenised. Padding, where `attention_mask` is 0, is removed."""
    ids = _numbers(input_ids)
    is_real = _numbers(masks.pop("attention_mask", ABSENT), len(ids)) or [1] * len(ids)
    expected = _numbers(labels, len(ids)) or ids
    if any(label not in (id_, _IGNORED_LABEL) for id_, label in zip(ids, expected, strict=True)):
        raise RowError(f'each of "{labels.column}" must be its own token or {_IGNORED_LABEL}; do not shift the labels')
    loss_masks = [[label != _IGNORED_LABEL for label in expected]]
    loss_masks += filter(None, (_numbers(mask, len(ids)) for mask in masks.values()))
    kept = [index for index in range(len(ids)) if is_real[index]]
    return Pretokenized([ids[index] for index in kept], [all(mask[index] for mask in loss_masks) for index in kept])


def _numbers(cell: Cell, length: int | None = None) -> list[Any]:
    numbers = as_list(cell.value, f'"{cell.column}"')
    if not all(isinstance(number, int) for number in numbers):
        raise RowError(f'"{cell.column}" holds {glimpse(numbers)}, where a list of whole numbers is needed')
    if numbers and length not in (None, len(numbers)):
        raise RowError(f'"{cell.column}" has {len(numbers):,} numbers, but there are {length:,} tokens')
    return numbers
