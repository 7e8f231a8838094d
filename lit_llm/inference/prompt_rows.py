"""Reads the prompts in rows that need have no answers. An answer that a row does have is not shown to the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from lit_llm.data.formats import Format, choose_format
from lit_llm.data.formats.candidates import column_names
from lit_llm.data.formats.cells import fold, quoted
from lit_llm.data.formats.layouts import ANSWER, CHAT, PROMPT, SIDES
from lit_llm.data.reading import ReadingLog, Row, open_source
from lit_llm.data.records import Conversation, SourceTarget
from lit_llm.data.source import Source
from lit_llm.errors import RowError, UserError, require
from lit_llm.inference.chat import Prompter
from lit_llm.terminal import note, warn

_STAND_IN = "(no answer)"  # the name and the value of a column that takes the answer's place, as every format needs one
_ABOUT_ANSWERS = ("target", "tgt", "answers", "reasoning_content", "label")
_ANSWER_SLOTS = {*ANSWER, *SIDES["chosen"], *SIDES["rejected"], *_ABOUT_ANSWERS}
_SOURCE_NAMES = ("source", "src", "input", "inputs", "input_text", "text", *PROMPT)
_ROWS_TO_DETECT_BY = 100


def read_rows(source: Source) -> list[Row]:
    tables = open_source(source)
    require(len(tables) == 1, f"{source['path']} has the splits {', '.join(tables)}; choose one with --split")
    (table,) = tables.values()
    log = ReadingLog()
    rows = []
    for row in table.rows(log):
        require(not row.error, f"{where(row)}: {row.error}")
        rows.append(row)
    require(rows, f"{table.name} has no rows")
    for guess in log.notes:
        note(guess)
    for warning in log.warnings:
        warn(warning)
    return rows


def where(row: Row) -> str:
    return f"{row.file}, {row.place} {row.line}"


@dataclass(frozen=True)
class PromptReader:
    """Turns the rows of one file into token ids, with the formats that training uses.

    Attributes:
        hidden: The folded names of the answers' columns, which could pass for a context or a system message.
    """

    format: Format
    prompter: Prompter
    max_positions: int | None
    hidden: frozenset[str]

    @classmethod
    def of(
        cls, rows: Sequence[Row], settings: Sequence[Mapping[str, Any]], prompter: Prompter, max_positions: int | None
    ) -> Self:
        """By the first of `settings` that fits the rows. Each holds a source's `format`, `columns` and `roles`."""
        problems = []
        for one in settings or [{}]:
            hidden = _answer_columns(one.get("columns", {}))
            first_rows = [_with_stand_in(row.fields, hidden) for row in rows[:_ROWS_TO_DETECT_BY]]
            try:
                chosen = _prompt_format(first_rows, one, is_chat=bool(prompter.template))
                return cls(chosen, prompter, max_positions, hidden)
            except UserError as error:
                problems.append(error)
        advice = "name the prompt's column with --prompt, or join several as in --prompt '{A}: {B}'"
        raise UserError(f"{rows[0].file}: {problems[0]}; {advice}")

    def ids(self, fields: Mapping[str, Any]) -> list[int]:
        """Raises `RowError` for a row that cannot be answered."""
        record = self.format.parse(_with_stand_in(fields, self.hidden))
        for template in self.format.templates:
            if template.written == self.format.required[0]:
                _require_text([cell.text for cell in template.cells(fields)])
        if isinstance(record, SourceTarget):
            _require_text([record.source])
            ids = self.prompter.ids([{"role": "user", "content": record.source}])
        else:
            assert isinstance(record, Conversation)
            ids = self.prompter.conversation_ids(_without_answer(record))
        if self.max_positions and len(ids) >= self.max_positions:
            raise RowError(f"the prompt has {len(ids):,} tokens, and the model takes {self.max_positions:,} in all")
        return ids


def _answer_columns(columns: Mapping[str, str]) -> frozenset[str]:
    """But for those that the prompt is made of, too."""
    answers = {fold(name) for slot, name in columns.items() if fold(slot) in _ANSWER_SLOTS}
    others = [name for slot, name in columns.items() if fold(slot) not in _ANSWER_SLOTS]
    return frozenset(answers - {fold(part) for name in others for part in re.split("[{}]", name)})


def _with_stand_in(fields: Mapping[str, Any], hidden: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if fold(name) not in hidden} | {_STAND_IN: _STAND_IN}


def _prompt_format(rows: list[dict[str, Any]], settings: Mapping[str, Any], is_chat: bool) -> Format:
    found = [name for name in column_names(rows) if name != _STAND_IN]
    columns = {slot: name for slot, name in settings.get("columns", {}).items() if fold(slot) not in _ANSWER_SLOTS}
    for name, named in _chat_readings(found, columns, settings) if is_chat else _text_readings(found, columns):
        source = {**settings, "format": name, "columns": named, "keep_empty_prompts": True, "keep_undesirable": True}
        try:
            return choose_format(rows, cast(Source, source), pairs=False)
        except UserError as error:
            if "no column" in str(error):  # which no other format would mend
                raise UserError(str(error).replace(f', "{_STAND_IN}"', "")) from None
    raise UserError(f"it is not clear which of the columns {quoted(found)} holds the prompt")


def _chat_readings(found: list[str], columns: dict[str, str], settings: Mapping[str, Any]) -> list[tuple[str, dict]]:
    """Formats to try, each with its `columns`, in the order in which training prefers them."""
    answered = columns | {"output": _STAND_IN}
    readings = [("messages", columns), ("alpaca", answered), ("prompt_completion", answered)]
    if len(found) == 1 and fold(found[0]) not in CHAT and not columns:
        readings.append(("prompt_completion", answered | {"prompt": found[0]}))
    names_completion = "completion" in map(fold, settings.get("columns", {}))
    preferred = settings.get("format") or ("prompt_completion" if names_completion else None)
    return sorted(readings, key=lambda reading: reading[0] != preferred)


def _text_readings(found: list[str], columns: dict[str, str]) -> list[tuple[str, dict]]:
    usual = [column for name in _SOURCE_NAMES for column in found if fold(column) == name]
    sources = [*columns.values(), *usual, *(found if len(found) == 1 else [])]
    return [("source_target", {"source": source, "target": _STAND_IN}) for source in sources[:1]]


def _without_answer(chat: Conversation) -> Conversation:
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    _require_text([message["content"] for message in messages if message["role"] in ("user", "tool")])
    return replace(chat, messages=messages, unscored=frozenset(), masked={})


def _require_text(texts: list[str]) -> None:
    if not any(text.strip() for text in texts):
        raise RowError("the prompt is empty")
