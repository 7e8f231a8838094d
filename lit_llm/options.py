"""Between Python arguments and a config: options that are given as dicts, and objects that know their arguments."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self, TypeVar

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


def expanded(value: Any) -> Any:
    """A path as text, with `~` spelled out. Anything else stays as it is."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


class RecordsArguments:
    """Remembers the arguments of its constructor, for a run's config.yaml and for Ray's workers."""

    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        instance.init_args = dict(zip(names, args, strict=False)) | kwargs
        return instance
