"""Tokenises a source once, on all cores, into the cache."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from lit_llm import terminal
from lit_llm.batch import Example
from lit_llm.data.cache import cached
from lit_llm.data.formats import Format, choose_format, has_column, is_true
from lit_llm.data.formats.feedback import choose_feedback_format
from lit_llm.data.formats.score_gap import SCORE_COLUMNS, score_gap
from lit_llm.data.notes import DroppedRow
from lit_llm.data.placeholder import NO_FEATURES, with_times
from lit_llm.data.reading import ReadingLog, Row, Table
from lit_llm.data.reading.table import TOO_LARGE, characters_in, drawn_numbers
from lit_llm.data.records import Record
from lit_llm.data.source import CONDITIONS, Source
from lit_llm.data.store import Corpus, CorpusWriter, EntryBatch, EntryTotals, RowStatus, Summary
from lit_llm.data.tokenize import Encoded, Encoder
from lit_llm.data.workers import map_in_order
from lit_llm.errors import RowError, UserError, require

RowKind = Literal["supervised", "pairs", "feedback"]

EXCLUDED = "excluded"
TOO_CLOSE = "scores too close"
NOT_SAMPLED = "not sampled"
BAD_ROW = "bad row"

_FILTERS = (*CONDITIONS, "min_score_gap")  # they come before `sample`, and need every row
_ROWS_TO_DETECT_BY = 100
_CHARACTERS_TO_DETECT_BY = 16_000_000
_CHUNK_ROWS = 500
_CHUNK_CHARACTERS = 500_000
_HOW_TO_SKIP = "To drop and count such rows, give the source skip_bad_rows: true."

_Selection = Iterator[tuple[Row, str | None]]  # each row, with the reason to drop it if there is one
_Chunk = list[tuple[int, Row, str | None]]  # the same, after the row's number


def tokenised(name: str, table: Table, source: Source, encoder: Encoder, kind: RowKind, hashes: bool) -> Corpus:
    """The corpus of `table`, from the cache if it is there. With `hashes`, it has the hash of each row's content."""
    unkeyed = ("path", "name", "token", "weight")
    settings = {key: value for key, value in source.items() if key not in unkeyed}
    if "sample" in source and source.keys().isdisjoint(_FILTERS):
        table = table.sampled(source["sample"], source["seed"])
    facts = [settings, encoder.fingerprint(), kind, hashes]
    fill = partial(build, name=name, table=table, source=source, encoder=encoder, kind=kind, hashes=hashes)
    return Corpus(name, cached(name, table, facts, fill))


def build(folder: Path, name: str, table: Table, source: Source, encoder: Encoder, kind: RowKind, hashes: bool) -> None:
    log = ReadingLog()
    rows = _read(table, source, log)
    first = _first_rows(rows)
    format_ = _format_of(name, first, source, kind, encoder)
    format_ = format_.linked(
        lambda: (row.fields for row in _read(table.unsampled, source, ReadingLog()) if not row.error)
    )
    tokenize_chunk = _ChunkTokenizer(format_, encoder, source.get("skip_bad_rows", False), hashes)
    selected = _filtered(name, chain(first, rows), source)
    if "sample" in source and not table.sampled_from:
        selected = _sampled(name, selected, table, source, log)
    notes: Counter[str] = Counter()
    with terminal.progress(in_percent=True) as bar, CorpusWriter(folder) as writer:
        task = bar.add_task(f"Tokenising {terminal.visible(name)}", total=1)
        for entries, chunk_notes in map_in_order(tokenize_chunk, _chunks(selected, table)):
            writer.write(entries)
            notes += chunk_notes
            bar.update(task, completed=log.share_read, refresh=True)
        if table.sampled_from:
            unfetched = {NOT_SAMPLED: table.sampled_from - source["sample"]}
            writer.totals.add(EntryTotals(rows=table.sampled_from, dropped=unfetched))
        writer.finish(Summary(format_.describe(), format_.layout.uses_template, log.notes, log.warnings, dict(notes)))


def _read(table: Table, source: Source, log: ReadingLog) -> Iterator[Row]:
    """The rows. One over the limit is refused at once, since asking for the next would read the rest of it."""
    for row in table.rows(log):
        if row.error and row.error.startswith(TOO_LARGE) and not source.get("skip_bad_rows"):
            raise UserError(f"{row.file}, {row.place} {row.line}: {row.error}\n{_HOW_TO_SKIP}")
        yield row


def _first_rows(rows: Iterator[Row]) -> list[Row]:
    first = []
    characters = 0
    for row in rows:
        first.append(row)
        characters += characters_in(row.fields)
        if len(first) == _ROWS_TO_DETECT_BY or characters > _CHARACTERS_TO_DETECT_BY:
            break
    return first


def _format_of(name: str, first: list[Row], source: Source, kind: RowKind, encoder: Encoder) -> Format:
    require(first, f"{name} has no rows")
    valid = [row.fields for row in first if row.error is None]
    if not valid:
        raise UserError(f"{first[0].file}, {first[0].place} {first[0].line}: {first[0].error}")
    used_elsewhere = {*(SCORE_COLUMNS if "min_score_gap" in source else ())}
    used_elsewhere |= encoder.placeholder.columns(valid) if encoder.placeholder else set()
    choose = choose_feedback_format if kind == "feedback" else partial(choose_format, pairs=kind == "pairs")
    try:
        format_ = choose(valid, source, used_elsewhere=used_elsewhere, legacy=encoder.legacy_rows)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    return replace(format_, has_features=encoder.placeholder is not None)


def _filtered(name: str, rows: Iterator[Row], source: Source) -> _Selection:
    """Applies `exclude_if`, `include_if` and `min_score_gap`."""
    conditions = {setting: str(source.get(setting)) for setting in CONDITIONS if source.get(setting)}
    unseen = conditions
    for row in rows:
        if unseen:
            unseen = {setting: column for setting, column in unseen.items() if not has_column(row.fields, column)}
        try:
            if conditions and not row.error and not _meets(conditions, row):
                yield row, EXCLUDED
            elif "min_score_gap" in source and not row.error and score_gap(row.fields) < source["min_score_gap"]:
                yield row, TOO_CLOSE
            else:
                yield row, None
        except RowError as error:
            yield row._replace(fields={}, error=str(error)), None
    for setting, column in unseen.items():
        raise UserError(f'{name}: {setting} names the column "{column}", which no row has')


def _meets(conditions: dict[str, str], row: Row) -> bool:
    return all(is_true(row.fields, column, setting) == CONDITIONS[setting] for setting, column in conditions.items())


def _sampled(name: str, rows: _Selection, table: Table, source: Source, log: ReadingLog) -> _Selection:
    """Applies `sample`, after reading the table once more to count its rows."""
    counted = _filtered(name, _read(table, source, ReadingLog()), source)
    eligible = sum(not (reason or row.error) for row, reason in counted)
    if source["sample"] > eligible:
        log.notes.append(f"{name}: sample is {source['sample']:,}, but there are only {eligible:,} rows to draw from")
    drawn = np.zeros(eligible, bool)
    drawn[drawn_numbers(eligible, source["sample"], source["seed"])] = True
    draws = iter(drawn)  # too few if the table has grown, and then the cache reads it again
    for row, reason in rows:
        yield row, reason if reason or row.error or next(draws, False) else NOT_SAMPLED


def _chunks(rows: _Selection, table: Table) -> Iterator[_Chunk]:
    chunk: _Chunk = []
    characters = 0
    for position, (row, reason) in enumerate(rows):
        number = row.line - 1 if table.sampled_from else position
        chunk.append((number, row._replace(fields={}) if reason else row, reason))
        characters += 0 if reason else characters_in(row.fields)
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


@dataclass(frozen=True)
class _ChunkTokenizer:
    """Runs in a worker. It turns a chunk of rows into the store's entries, and counts the notes on them."""

    format: Format
    encoder: Encoder
    skip_bad_rows: bool
    hashes: bool

    def __call__(self, chunk: _Chunk) -> tuple[EntryBatch, Counter[str]]:
        notes: Counter[str] = Counter()
        parsed = [self._parse(row, reason, notes) for _, row, reason in chunk]
        valid = [(one, id_) for one, id_ in parsed if not isinstance(one, Encoded)]
        encoded = iter(self.encoder.encode([one for one, _ in valid], [id_ for _, id_ in valid]))
        entries: list[tuple[RowStatus, Example | None]] = []
        content_hashes = {}
        for (number, row, _), (one, feature_id) in zip(chunk, parsed, strict=True):
            result = one if isinstance(one, Encoded) else next(encoded)
            dropped = BAD_ROW if result.error else result.dropped
            truncated = result.truncated and not dropped
            status = RowStatus(number, row.file, row.place, row.line, dropped, result.error, truncated, feature_id)
            if result.error and not self.skip_bad_rows:
                raise UserError(f"{status.where}: {result.error}\n{_HOW_TO_SKIP}")
            first, *others = result.examples or [None]
            entries.append((status, first))
            entries += [(status._replace(truncated=False), example) for example in others]  # a row counts once
            notes.update(result.notes)
            if self.hashes and result.examples:
                content_hashes[number] = self.format.content_hash(row.fields, feature_id)
        return EntryBatch(entries, content_hashes), notes

    def _parse(self, row: Row, reason: str | None, notes: Counter[str]) -> tuple[Record | Encoded, str | None]:
        """The row's record, or its status if that is clear already; and the id of its features."""
        if reason or row.error:
            return Encoded(dropped=reason, error=row.error), None
        said: list[str] = []
        try:
            placeholder = self.encoder.placeholder
            if not placeholder:
                return self.format.parse(row.fields, said), None
            id_ = placeholder.id_of(row.fields)
            if id_ is not None and id_ not in placeholder.features:
                # Not an error yet, so that all missing ids can be reported at once.
                return Encoded(dropped=BAD_ROW if self.skip_bad_rows else NO_FEATURES), id_
            return self.format.parse(with_times(row.fields), said), id_
        except DroppedRow as dropped:
            return Encoded(dropped=dropped.reason), None
        except RowError as error:
            return Encoded(error=str(error)), None
        finally:
            if said:
                notes.update(said)
