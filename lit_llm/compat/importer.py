"""Makes the names in `old_names` work, each with a `DeprecationWarning`."""

import pkgutil
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from lit_llm.compat.old_names import OLD_NAMES

_NEW_NAMES = {f"lit_llm.{old}": f"lit_llm.{new}" for old, new in OLD_NAMES.items()}


class OldNameFinder:
    """An import hook for the modules that have moved, and for those in which a name has changed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("lit_llm.") or not any(f"{old}.".startswith(f"{name}.") for old in _NEW_NAMES):
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        if spec.origin is None and name not in _NEW_NAMES:
            return None
        spec.loader = _Loader(name, spec.origin or "")
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        else:
            successor = _resolve(self.name)
            vars(module).update({name: value for name, value in vars(successor).items() if not name.startswith("__")})
        vars(module)["__getattr__"] = partial(_old_name_in, self.name)
        for old, new in _NEW_NAMES.items():
            owner, _, member = old.rpartition(".")
            place, _, class_name = owner.rpartition(".")
            if place == self.name and class_name[0].isupper():
                setattr(getattr(module, class_name), member, property(partial(_old_member, old, new)))


def _old_name_in(module: str, name: str) -> Any:
    if f"{module}.{name}" not in _NEW_NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _resolve(f"{module}.{name}")


def _resolve(old: str) -> Any:
    warnings.warn(f"{old} is now {_NEW_NAMES[old]}", DeprecationWarning, stacklevel=3)
    return pkgutil.resolve_name(_NEW_NAMES[old])


def _old_member(old: str, new: str, instance: object) -> Any:
    warnings.warn(f"{old} is now {new}", DeprecationWarning, stacklevel=2)
    return getattr(instance, new.rpartition(".")[2])
