"""The account of a conversion. A key is settled only by being named in a setting, a difference, a skip or a refusal."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lit_llm.errors import UserError, require

_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}


@dataclass
class Translated:
    """One of our values, and the Axolotl keys that it comes from."""

    value: Any
    keys: list[str]


@dataclass
class Conversion:
    """What became of the keys. The last three map a sentence to the keys that it is about.

    Attributes:
        settings: Ours, by their names on the command line.
        differences: Where the nearest setting stands in for Axolotl's.
        not_needed: Why keys are left out.
        refused: The features that are missing.
    """

    settings: dict[str, Translated] = field(default_factory=dict)
    differences: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    not_needed: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    refused: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def value_of(self, setting: str) -> Any:
        return self.settings[setting].value if setting in self.settings else None


class Section:
    """A mapping in Axolotl's config: the whole, or a part such as `datasets[0]`, which is the `prefix` of its keys."""

    def __init__(
        self, given: Mapping[Any, Any], conversion: Conversion, prefix: str = "", used: list[str] | None = None
    ) -> None:
        self.conversion = conversion
        self.used = [] if used is None else used
        self._given = {str(key): value for key, value in given.items()}
        self._prefix = prefix
        self._settled: set[str] = set()
        self.asked: set[str] = set()  # the keys that a translation looked for, which a misspelt one may be

    def within(self, name: str, given: Any) -> "Section":
        require(isinstance(given, dict), f"{self._prefix}{name} must be a mapping")
        return Section(given, self.conversion, f"{self._prefix}{name}.", self.used if self._prefix else None)

    def get(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """The key's value, which must be of this `kind` or of one in a tuple. An empty key gives the `default`."""
        self.asked.add(key)
        value = self._given.get(key)
        if value is None or value == "":
            return default
        kinds = kind if isinstance(kind, tuple) else (kind,)
        for one in kinds:
            with suppress(ValueError):
                return _as_kind(one, value)
        raise UserError(f"{self._prefix}{key} must be {', or '.join(_KINDS[one] for one in kinds)}, not {value!r:.80}")

    def positive(self, key: str, kind: Any = int, default: Any = None) -> Any:
        value = self.get(key, kind, default)
        require(value is None or value > 0, f"{self._prefix}{key} must be above 0, not {value}")
        return value

    def names(self, key: str) -> list[str]:
        """A list of texts, of which a lone text is the only one."""
        value = self.get(key, (str, list), [])
        names = [value] if isinstance(value, str) else value
        require(all(isinstance(name, str) for name in names), f"{self._prefix}{key} must be a list of texts")
        return names

    def settle(self, *keys: str) -> list[str]:
        """Marks as dealt with those of the keys that the config has, and gives their full names."""
        present = [key for key in keys if key in self._given]
        self._settled.update(present)
        return [self._prefix + key for key in present]

    def unsettled(self) -> dict[str, Any]:
        return {key: value for key, value in self._given.items() if key not in self._settled}

    def put(self, setting: str, value: Any, *keys: str) -> None:
        self.conversion.settings[setting] = Translated(value, self.settle(*keys))

    def use(self, *keys: str) -> None:
        """For keys that go into one value together, as a data set's do. Inner sections add to the same `used`."""
        self.used += [name.removeprefix(self._prefix) for name in self.settle(*keys)]

    def copy(self, key: str, kind: Any, setting: str) -> None:
        """Translates a key that means the same here. One that is false is left to the default."""
        value = self.get(key, kind)
        if value is not None and value is not False:
            self.put(setting, value, key)

    def differs(self, how: str, *keys: str) -> None:
        self.conversion.differences[how] += self.settle(*keys)

    def skip(self, reason: str, *keys: str) -> None:
        """Leaves out those of the keys that are still unsettled."""
        for name in self.settle(*(key for key in keys if key not in self._settled)):
            self.conversion.not_needed[reason].append(name)

    def refuse(self, feature: str, *keys: str) -> None:
        self.conversion.refused[feature] += self.settle(*keys)


def _as_kind(kind: type, value: Any) -> Any:
    if kind is float and type(value) in (int, float, str):  # YAML reads 2e-5 as text
        if not math.isfinite(float(value)):
            raise ValueError
        return float(value)
    if kind is int and (type(value) is str or (type(value) is float and value.is_integer())):
        return int(value)
    if kind is bool and type(value) is str and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if kind is str and type(value) is int:  # such as a commit of digits only
        return str(value)
    if kind is object or type(value) is kind:
        return value
    raise ValueError
