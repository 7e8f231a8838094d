"""A format, bound to the columns of one source."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import xxhash

from lit_llm.data.formats import screening
from lit_llm.data.formats.cells import Cell, fold, fold_keys, is_blank, is_empty, quoted
from lit_llm.data.formats.column_template import ColumnTemplate
from lit_llm.data.formats.context import Roles, RowContext
from lit_llm.data.formats.labels import is_good
from lit_llm.data.formats.layouts import LATER_NAMES, Layout
from lit_llm.data.formats.messages import ROLES
from lit_llm.data.notes import Correction
from lit_llm.data.records import Pair, Record, RecordGroup, Undesirable
from lit_llm.errors import RowError

_MOST_SETS_OF_KEYS = 256


class RowKeys(NamedTuple):
    """What each of a row's keys is for."""

    required: list[str]
    optional: list[tuple[str, str]]  # each slot with its key
    later: list[str]  # optional keys that the first release ignored
    labels: list[str]
    media: list[str]
    unreported: list[str]


@dataclass(frozen=True)
class Format:
    """Turns a source's rows into records. `choose_format` makes it.

    Attributes:
        layout: The format, with its reader.
        required: The rows' own names of the columns that the reader needs, in its order.
        optional: The reader's other cells, each with the names to look under: they may first occur late in a file.
        labels: The folded names of the columns that mark a row as good or bad, where only good rows are learned.
        feedback: Instead, where both are learned, the column that must have each row's label.
        used_elsewhere: The folded names of the columns that other settings use.
        reported: The folded names of the unused columns that `notes` lists.
        roles: The source's own role names, folded, and what they mean.
        chosen_only: Whether a pair gives just its chosen conversation, for SFT.
        text_only: The source's setting, as are `keep_undesirable` and `keep_empty_prompts`.
        has_features: The run has features, which stand for the rows' videos.
        legacy: The data's `legacy_rows`.
        link: Completes a row that refers to other rows.
        templates: The columns that are made from others. Each goes by the template's own text.
        notes: What the user should be told of how the columns were read.
    """

    layout: Layout
    required: tuple[str, ...]
    optional: tuple[tuple[str, tuple[str, ...]], ...] = ()
    labels: tuple[str, ...] = ()
    feedback: str | None = None
    used_elsewhere: frozenset[str] = frozenset()
    reported: frozenset[str] = frozenset()
    roles: tuple[tuple[str, str], ...] = ()
    chosen_only: bool = False
    text_only: bool = False
    keep_undesirable: bool = False
    keep_empty_prompts: bool = False
    has_features: bool = False
    legacy: bool = False
    link: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None
    templates: tuple[ColumnTemplate, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.layout.name

    def describe(self) -> str:
        """The name, with any guess made: `prompt_completion (completion from "Answer")`."""
        return f"{self.name} ({'; '.join(self.notes)})" if self.notes else self.name

    def linked(self, read_rows: Callable[[], Iterable[Mapping[str, Any]]]) -> Self:
        """This format, ready for its source. All rows are read here only if they refer to each other."""
        return replace(self, link=self.layout.links(read_rows())) if self.layout.links else self

    def parse(self, fields: Mapping[str, Any], notes: list[str] | None = None) -> Record:
        """The row's record. What there is to say about the row is added to `notes`, even if this raises.

        Raises:
            RowError: The row cannot be read. It gives the cause and the remedy.
            DroppedRow: The row is sound, but not to be trained on.
        """
        row = RowContext(self.legacy, [] if notes is None else notes, self._roles, self.text_only)
        if self.layout.is_correction:
            row.corrects(Correction.NEW_SHAPES)
        fields = self._completed(fields)
        keys = self._keys_of(tuple(fields))
        if keys.unreported:
            row.left_over("column", {key: fields[key] for key in keys.unreported})
        if keys.later and not all(is_empty(fields[key]) for key in keys.later):
            row.corrects(Correction.NEW_KEYS)
        required = [_cell(fields, key, row) for key in keys.required]
        record = self.layout.read(row, *required, **{slot: _cell(fields, key, row) for slot, key in keys.optional})
        if self.chosen_only:
            record = _chosen(record)
        for key in keys.media:
            screening.screen_media(record, Cell(key, fields[key]), row)
        if not self.has_features:
            screening.screen_media_paths(record, row)
        for key in keys.labels:
            screening.screen_label(record, Cell(key, fields[key]), row, keep=self.keep_undesirable)
        if not self.keep_empty_prompts:
            screening.screen_prompt(record, row)
        return Undesirable(record) if self._is_labelled_bad(fields) else record

    def content_hash(self, fields: Mapping[str, Any], feature_id: str | None) -> int:
        """64 bits that follow from the cells that are used, and not from their names, order or file type."""
        completed = self._completed(fields)
        keys = self._keys_of(tuple(completed))
        used = {key: completed[key] for key in (*keys.required, *(key for _, key in keys.optional))}
        for template in self.templates:
            used.pop(template.written, None)
            used.update(template.cells(fields))
        texts = sorted(_canonical_text(value) for value in (*used.values(), feature_id) if not is_empty(value))
        return xxhash.xxh3_64_intdigest("\0".join(texts).encode(errors="replace"))

    def _is_labelled_bad(self, fields: Mapping[str, Any]) -> bool:
        if self.feedback is None:
            return False
        value = fields[self.feedback] if self.feedback in fields else fold_keys(fields).get(fold(self.feedback))
        return not is_good(Cell(self.feedback, value))

    def _completed(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.templates:
            fields = {**fields, **{template.written: self._filled(template, fields) for template in self.templates}}
        return self.link(fields) if self.link else fields

    def _filled(self, template: ColumnTemplate, fields: Mapping[str, Any]) -> str:
        """A prompt or an answer whose cells are all blank is blank, so that its row is dropped and counted."""
        must_hold_text = self.required[1:] if self.keep_empty_prompts else self.required
        if template.written in must_hold_text and all(is_blank(cell.value) for cell in template.cells(fields)):
            return ""
        return template.fill(fields)

    @cached_property
    def _roles(self) -> Roles:
        return {**ROLES, **dict(self.roles)}

    @cached_property
    def _located(self) -> dict[tuple[str, ...], RowKeys]:
        return {}

    def _keys_of(self, keys: tuple[str, ...]) -> RowKeys:
        """Nearly all of a source's rows have the same keys."""
        if keys not in self._located:
            if len(self._located) == _MOST_SETS_OF_KEYS:
                self._located.clear()
            self._located[keys] = self._locate(keys)
        return self._located[keys]

    def _locate(self, keys: tuple[str, ...]) -> RowKeys:
        by_folded_name = {fold(key): key for key in keys}

        def find(*names: str) -> list[str]:
            return [
                name if name in keys else by_folded_name[fold(name)] for name in names if fold(name) in by_folded_name
            ]

        missing = [name for name in self.required if not find(name)]
        if missing:
            raise RowError(
                f"the row lacks {quoted(missing)}, which the {self.name} format needs (it has {quoted(keys)}); "
                "fix it, or put rows of another format in a source of their own"
            )
        required = find(*self.required)
        optional = [(slot, key) for slot, names in self.optional for key in find(*names)[:1]]
        labels = find(*self.labels)
        used = {*required, *labels, *(key for _, key in optional)}
        unused = [key for key in keys if key not in used and fold(key) not in self.used_elsewhere]
        return RowKeys(
            required,
            optional,
            later=[key for _, key in optional if fold(key) in LATER_NAMES],
            labels=labels,
            media=[key for key in unused if screening.may_hold_media(key) and not self._is_feature(key)],
            unreported=[key for key in unused if fold(key) not in self.reported],
        )

    def _is_feature(self, key: str) -> bool:
        return self.has_features and "video" in fold(key)


def _cell(fields: Mapping[str, Any], key: str, row: RowContext) -> Cell:
    value = fields[key]
    if type(value) is float:
        row.require_finite(value, f'"{key}"')
    return Cell(key, value)


def _canonical_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _chosen(record: Record) -> Record:
    if isinstance(record, RecordGroup):
        return RecordGroup(tuple(map(_chosen, record.records)))
    return record.chosen if isinstance(record, Pair) else record
