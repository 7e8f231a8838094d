"""Chooses a source's format from its settings and first rows, or says what would work."""

from collections.abc import Iterable, Mapping

from lit_llm.data.formats.candidates import Candidate, Rows, candidates_for, column_names, likeliest, slot_for, suited
from lit_llm.data.formats.cells import fold, quoted
from lit_llm.data.formats.format import Format
from lit_llm.data.formats.layouts import ANSWER, PAIRED, PROMPT, SIDES, SUPERVISED, Layout
from lit_llm.data.formats.messages import ROLES
from lit_llm.data.source import Source
from lit_llm.errors import UserError, require

CHOSEN = "chosen"  # the format that trains SFT on the chosen side of pairs, however they are laid out

_USE_DPO = (
    "Train on pairs with DPOModule and PreferenceData (--model DPOModule --data PreferenceData). "
    "SFTModule and SFTData need messages, or prompt and completion; to give them the chosen side, set format: chosen"
)
_USE_SFT = (
    "DPOModule and PreferenceData need the columns chosen and rejected, with a prompt unless both are whole "
    "conversations. Train on other rows with SFTModule and SFTData (--model SFTModule --data SFTData)"
)


def choose_format(first_rows: Rows, source: Source, *, pairs: bool) -> Format:
    """The format of a source, from up to 100 of its first rows and its `format`, `columns` and `roles`.

    Raises:
        UserError: No format fits, or more than one does. The caller puts the source's name before the message.
    """
    require(first_rows, "there are no rows")
    name = fold(source.get("format") or "")
    layouts = _layouts_named(name, pairs)
    found = column_names(first_rows)
    settings = _check_columns(source.get("columns") or {}, found, layouts, pairs)
    roles = _check_roles(source.get("roles") or {})
    if not (pairs or name or _names_required_column(settings)) and _has_sides(found):
        raise UserError(f"the rows are preference pairs, with the columns {quoted(found)}. {_USE_DPO}")

    candidates = [candidate for layout in layouts for candidate in candidates_for(layout, found, settings)]
    if name in ("", CHOSEN):
        candidates = suited(candidates, first_rows, {**ROLES, **roles})
    candidates = likeliest(candidates, settings)
    if not candidates or (not name and not settings and _is_half_a_chat(candidates[0], found)):
        raise UserError(_nothing_fits(name, layouts, found, pairs))
    if len(candidates) > 1:
        options = "".join(f"\n  {_as_settings(candidate)}" for candidate in candidates)
        raise UserError(f"the columns {quoted(found)} can be read in more than one way; set one of these:{options}")

    ignored = {fold(source.get("exclude_if") or "")}
    unused = [column for column in found if column not in candidates[0].used and fold(column) not in ignored]
    return _bind(candidates[0], unused, roles, chosen_only=name == CHOSEN)


def _bind(candidate: Candidate, unused: list[str], roles: Mapping[str, str], *, chosen_only: bool) -> Format:
    layout = candidate.layout
    columns = candidate.columns
    taken = set(map(fold, candidate.used))
    optional = []
    for slot, synonyms in layout.optional.items():
        others = [] if slot in candidate.named else [name for name in synonyms if name not in taken]
        optional.append((slot, (columns[slot], *others) if slot in columns else tuple(others)))
    notes = (
        "the chosen side only" if chosen_only else "",
        ", ".join(f'{slot} from "{column}"' for slot, column in candidate.guesses.items()),
        f"not using {quoted(unused, limit=6)}" if unused else "",
    )
    return Format(
        layout.name,
        layout.read,
        required=tuple(columns[slot] for slot in layout.required),
        optional=tuple(optional),
        roles=tuple(roles.items()),
        chosen_only=chosen_only,
        notes=tuple(filter(None, notes)),
    )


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
    settings = {}
    for name, column in columns.items():
        if not any(slot_for(layout, fold(name)) for layout in layouts):
            if fold(name) in SIDES and not pairs:
                raise UserError(f'columns: "{name}" is a column of preference pairs. {_USE_DPO}')
            slots = ", ".join(dict.fromkeys(slot for layout in layouts for slot in layout.slots))
            raise UserError(f'columns: "{name}" is unknown; write {{OURS: YOURS}}, where OURS is one of {slots}')
        if column not in spelling and fold(column) not in spelling:
            raise UserError(f'columns: the rows have no column "{column}"; they have {quoted(found)}')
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


def _has_sides(found: list[str]) -> bool:
    return all(any(fold(column) in names for column in found) for names in SIDES.values())


def _is_half_a_chat(candidate: Candidate, found: list[str]) -> bool:
    """A text column beside a prompt or an answer is probably its other half, and no document."""
    return candidate.layout.name == "text" and any(fold(column) in (*PROMPT, *ANSWER, "target") for column in found)


def _nothing_fits(name: str, layouts: list[Layout], found: list[str], pairs: bool) -> str:
    if pairs and not _has_sides(found) and any(any(candidates_for(layout, found, {})) for layout in SUPERVISED):
        return (
            f"the rows are not preference pairs: their columns are {quoted(found)}. {_USE_SFT}. "
            "If these are pairs, name their sides with columns: {chosen: COLUMN, rejected: COLUMN}"
        )
    needs = {layout.name: ", ".join(layout.required) for layout in layouts}
    usual = ("prompt", "chosen", "rejected") if layouts[0] in PAIRED else ("prompt", "completion")
    example = ", ".join(f"{slot}: COLUMN" for slot in (layouts[0].required if len(needs) == 1 else usual))
    if len(needs) == 1:
        hint = "" if pairs or not _has_sides(found) else f". {_USE_DPO}"
        return (
            f"format {name} needs {needs[name]}, but the columns are {quoted(found)}; set columns: {{{example}}}{hint}"
        )
    notes = {"hh": ' (as "Human: ... Assistant: ..." transcripts)', "implicit_preference": " (as lists of messages)"}
    table = "".join(f"\n  {format}: {slots}{notes.get(format, '')}" for format, slots in needs.items())
    return (
        f"the columns {quoted(found)} fit no format for certain. Say which is which, as in columns: {{{example}}}. "
        f"The formats and their columns are:{table}"
    )


def _as_settings(candidate: Candidate) -> str:
    columns = ", ".join(f"{slot}: {column}" for slot, column in candidate.columns.items())
    return f"format: {candidate.layout.name}, columns: {{{columns}}}"


def _names(layouts: Iterable[Layout]) -> list[str]:
    return sorted({layout.name for layout in layouts})
