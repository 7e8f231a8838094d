"""Chooses a source's format from its settings and first rows, or says what would work."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from lit_llm.data.formats.candidates import Candidate, Rows, candidates_for, column_names, likeliest, slot_for, suited
from lit_llm.data.formats.cells import fold, fold_keys, quoted
from lit_llm.data.formats.column_template import ColumnTemplate, is_template
from lit_llm.data.formats.format import Format
from lit_llm.data.formats.labels import LABEL_COLUMNS
from lit_llm.data.formats.layouts import ANSWER, PAIRED, PROMPT, SIDES, SUPERVISED, Layout, as_released
from lit_llm.data.formats.messages import ROLES
from lit_llm.data.formats.screening import are_labels
from lit_llm.data.source import CONDITIONS, Source
from lit_llm.errors import RowError, UserError, require

CHOSEN = "chosen"  # the format that trains SFT on the chosen side of pairs, however they are laid out
_MOST_UNUSED = 50  # further columns are reported with the rows that have them

_USE_DPO = (
    "Train on pairs with DPOModule and PreferenceData (--model DPOModule --data PreferenceData). "
    "SFTModule and SFTData need messages, or prompt and completion; to give them the chosen side, set format: chosen"
)
_USE_SFT = (
    "DPOModule and PreferenceData need the columns chosen and rejected, with a prompt unless both are whole "
    "conversations. Train on other rows with SFTModule and SFTData (--model SFTModule --data SFTData), or if they are "
    "labelled good or bad, with KTOModule and FeedbackData"
)


def choose_format(
    first_rows: Rows, source: Source, *, pairs: bool, used_elsewhere: Collection[str] = (), legacy: bool = False
) -> Format:
    """The format of a source, from up to 100 of its first rows and its `format`, `columns` and `roles`.

    `used_elsewhere` are the columns that the run uses, though no format does. `legacy` is the data's `legacy_rows`.

    Raises:
        UserError: No format fits, or more than one does. The caller puts the source's name before the message.
    """
    require(first_rows, "there are no rows")
    name = fold(source.get("format") or "")
    require(not (pairs and "keep_undesirable" in source), "keep_undesirable has no effect on pairs; remove it")
    layouts = _layouts_named(name, pairs)
    layouts = as_released(layouts) if legacy else layouts
    require(layouts, f"format {name} cannot be read with data.legacy_rows; remove that setting")
    first_rows = [{key: row[key] for key in row if key not in used_elsewhere} for row in first_rows]
    found = column_names(first_rows)
    columns = source.get("columns") or {}
    templates = [ColumnTemplate.parse(value, found) for value in columns.values() if is_template(value, found)]
    settings = _check_columns(columns, found, layouts, pairs)
    in_templates = {column for template in templates for column in template.columns}
    first_rows = [_with_templates(row, templates) for row in first_rows]
    roles = _check_roles(source.get("roles") or {})
    if not (pairs or name or _names_required_column(settings)) and has_sides(found):
        raise UserError(f"the rows are preference pairs, with the columns {quoted(found)}. {_USE_DPO}")

    # A column that a template holds is read a second time only if no format can do without it.
    free = [column for column in found if column not in in_templates]
    candidates = _candidates(layouts, free, settings) or _candidates(layouts, found, settings)
    if name in ("", CHOSEN):
        candidates = suited(candidates, first_rows, {**ROLES, **roles})
    candidates = likeliest(candidates, settings)
    if not candidates or (not name and not settings and _is_half_a_chat(candidates[0], found)):
        raise UserError(_nothing_fits(name, layouts, first_rows, pairs))
    if len(candidates) > 1:
        options = "".join(f"\n  {_as_settings(candidate)}" for candidate in candidates)
        raise UserError(f"the columns {quoted(found)} can be read in more than one way; set one of these:{options}")

    conditions = [source.get(key) or "" for key in CONDITIONS]
    elsewhere = frozenset(map(fold, [*used_elsewhere, *conditions, *in_templates]))
    candidate = candidates[0]
    taken = elsewhere | set(map(fold, candidate.used))
    labels = _label_columns(candidate.layout, first_rows, taken)
    unused = [column for column in found if fold(column) not in (*taken, *labels)]
    notes = (
        "the chosen side only" if name == CHOSEN else "",
        ", ".join(f'{slot} from "{_on_one_line(column)}"' for slot, column in candidate.guesses.items()),
        f"not using {quoted(unused[:_MOST_UNUSED], limit=_MOST_UNUSED)}" if unused else "",
    )
    return Format(
        candidate.layout,
        required=tuple(candidate.columns[slot] for slot in candidate.layout.required),
        optional=_optional_columns(candidate, in_templates),
        labels=labels,
        used_elsewhere=elsewhere,
        reported=frozenset(map(fold, unused[:_MOST_UNUSED])),
        roles=tuple(roles.items()),
        chosen_only=name == CHOSEN,
        text_only=source.get("text_only", False),
        keep_undesirable=source.get("keep_undesirable", False),
        keep_empty_prompts=source.get("keep_empty_prompts", False),
        legacy=legacy,
        templates=tuple(templates),
        notes=tuple(filter(None, notes)),
    ).linked(lambda: first_rows)


def _with_templates(row: Mapping[str, Any], templates: list[ColumnTemplate]) -> Mapping[str, Any]:
    with suppress(RowError):  # which is reported with its line when the row is parsed
        return {**row, **{template.written: template.fill(row) for template in templates}}
    return row


def _candidates(layouts: list[Layout], found: list[str], settings: Mapping[str, str]) -> list[Candidate]:
    return [candidate for layout in layouts for candidate in candidates_for(layout, found, settings)]


def _on_one_line(column: str) -> str:
    return column.replace("\n", "\\n")


def _optional_columns(candidate: Candidate, in_templates: set[str]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    columns = candidate.columns
    taken = set(map(fold, candidate.used | in_templates))
    optional = []
    for slot, synonyms in candidate.layout.optional.items():
        others = [] if slot in candidate.named else [name for name in synonyms if name not in taken]
        optional.append((slot, (columns[slot], *others) if slot in columns else tuple(others)))
    return tuple(optional)


def _label_columns(layout: Layout, rows: Rows, taken: Collection[str]) -> tuple[str, ...]:
    """The columns that mark an answer as good or bad. Beside a document or a pair, a label means something else."""
    if layout.name in ("text", "pretraining", *_names(PAIRED)):
        return ()
    folded = list(map(fold_keys, rows))
    return tuple(name for name in LABEL_COLUMNS if name not in taken and are_labels([row.get(name) for row in folded]))


def _layouts_named(name: str, pairs: bool) -> list[Layout]:
    ours = PAIRED if pairs else SUPERVISED
    if name == CHOSEN and not pairs:
        return list(PAIRED)
    layouts = [layout for layout in ours if name in ("", layout.name)]
    if layouts:
        return layouts
    known = ", ".join(_names(ours) if pairs else [*_names(ours), CHOSEN])
    if name not in (*_names(PAIRED + SUPERVISED), CHOSEN):
        raise UserError(f'format "{name}" is unknown; leave it out to have it detected, or use one of {known}')
    if pairs:
        raise UserError(f'format "{name}" is not one of pairs, which are {known}. {_USE_SFT}')
    raise UserError(f'format "{name}" is one of preference pairs. {_USE_DPO}')


def _check_columns(columns: Mapping[str, str], found: list[str], layouts: list[Layout], pairs: bool) -> dict[str, str]:
    """The `columns` setting, with its keys folded and its values spelled as in the rows."""
    spelling = {"": ""} | {fold(column): column for column in found} | {column: column for column in found}
    spelling |= {column: column for column in columns.values() if is_template(column, found)}
    settings = {}
    for name, column in columns.items():
        if not any(slot_for(layout, fold(name)) for layout in layouts):
            if fold(name) in SIDES and not pairs:
                raise UserError(f'columns: "{name}" is a column of preference pairs. {_USE_DPO}')
            slots = ", ".join(dict.fromkeys(slot for layout in layouts for slot in layout.slots))
            raise UserError(f'columns: "{name}" is unknown; write {{OURS: YOURS}}, where OURS is one of {slots}')
        if column not in spelling and fold(column) not in spelling:
            remedy = "Correct the name, or add that column"
            raise UserError(f'columns: the rows have no column "{column}"; they have {quoted(found)}. {remedy}')
        settings[fold(name)] = spelling[column if column in spelling else fold(column)]
    return settings


def _check_roles(roles: Mapping[str, str]) -> dict[str, str]:
    for theirs, ours in roles.items():
        if fold(ours) not in ROLES:
            known = ", ".join(dict.fromkeys(ROLES.values()))
            raise UserError(
                f'roles: "{theirs}" cannot mean "{ours}"; write {{YOURS: OURS}}, where OURS is one of {known}'
            )
    return {fold(theirs): ROLES[fold(ours)] for theirs, ours in roles.items()}


def _names_required_column(settings: Mapping[str, str]) -> bool:
    return any(slot_for(layout, name) in layout.required for layout in SUPERVISED for name in settings)


def has_sides(found: list[str]) -> bool:
    return all(any(fold(column) in names for column in found) for names in SIDES.values())


def _is_half_a_chat(candidate: Candidate, found: list[str]) -> bool:
    """A text column beside a prompt or an answer is probably its other half, and no document."""
    return candidate.layout.name == "text" and any(fold(column) in (*PROMPT, *ANSWER, "target") for column in found)


def _nothing_fits(name: str, layouts: list[Layout], rows: Rows, pairs: bool) -> str:
    found = column_names(rows)
    supervised = [layout for layout in SUPERVISED if not layout.is_fallback]
    if pairs and not has_sides(found) and any(_fits_by_name(layout, found) for layout in supervised):
        return (
            f"the rows are not preference pairs: their columns are {quoted(found)}. {_USE_SFT}. "
            "If these are pairs, name their sides with columns: {chosen: COLUMN, rejected: COLUMN}"
        )
    paired = [layout for layout in PAIRED if len(layout.required) > 1]
    if not (pairs or name) and suited(_candidates(paired, found, {}), rows, ROLES):
        return f"the rows are preference pairs, with the columns {quoted(found)}. {_USE_DPO}"
    needs: dict[str, str] = {}
    for layout in layouts:
        needs.setdefault(layout.name, ", ".join(layout.required))
    usual = ("prompt", "chosen", "rejected") if pairs or name == CHOSEN else ("prompt", "completion")
    example = ", ".join(f"{slot}: COLUMN" for slot in (layouts[0].required if len(needs) == 1 else usual))
    if len(needs) == 1:
        hint = "" if pairs or not has_sides(found) else f". {_USE_DPO}"
        return (
            f"format {name} needs {needs[name]}, but the columns are {quoted(found)}; set columns: {{{example}}}{hint}"
        )
    notes = {"hh": ' (as "Human: ... Assistant: ..." transcripts)', "implicit_preference": " (as lists of messages)"}
    table = "".join(f"\n  {format}: {slots}{notes.get(format, '')}" for format, slots in needs.items())
    return (
        f"the columns {quoted(found)} fit no format for certain. Say which is which, as in columns: {{{example}}}. "
        f"The formats and their columns are:{table}"
    )


def _fits_by_name(layout: Layout, found: list[str]) -> bool:
    return any(candidates_for(layout, found, {}))


def _as_settings(candidate: Candidate) -> str:
    columns = ", ".join(f"{slot}: {column}" for slot, column in candidate.columns.items())
    return f"format: {candidate.layout.name}, columns: {{{columns}}}"


def _names(layouts: Iterable[Layout]) -> list[str]:
    return sorted({layout.name for layout in layouts})
