"""Lets Python callers write a group of options as a dict, the way a config file does."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from lit_llm.errors import UserError

Options = TypeVar("Options")


def as_options(kind: type[Options], given: Options | Mapping[str, Any] | None, setting: str) -> Options:
    if isinstance(given, kind):
        return given
    if not isinstance(given, Mapping | None):
        raise UserError(f"{setting} must be a {kind.__name__} or a dict, not {given!r}")
    known = [field.name for field in fields(kind) if field.init]  # type: ignore[arg-type]
    for key in (given or {}).keys() - set(known):
        raise UserError(f'{setting} has no key "{key}"; its keys are {", ".join(known)}')
    return kind(**(given or {}))
