"""Reads and rebinds the compiled code of a model's classes. Each family has its own copy of the common functions."""

import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType
from typing import Any

from torch import nn

_METADATA = ("dtype", "device", "shape")


def unwrapped(function: Any) -> Any:
    """Without decorators. With the `kernels` package installed, transformers also wraps some functions in a module."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function) if callable(function) else function


def functions_called(function: Any) -> dict[str, Any]:
    """The functions of its own file that `function` names, with their decorators."""
    plain = unwrapped(function)
    found = {name: plain.__globals__.get(name) for name in plain.__code__.co_names}
    functions = {name: unwrapped(one) for name, one in found.items() if isinstance(one, FunctionType | nn.Module)}
    own = (name for name, one in functions.items() if getattr(one, "__globals__", None) is plain.__globals__)
    return {name: found[name] for name in own}


def code_of(module: nn.Module) -> list[FunctionType]:
    """A module's `forward`, and all the methods and functions of its own file that this leads to."""
    kind: type = type(module)
    return _code_of_class(kind)


@cache
def _code_of_class(kind: Any) -> list[FunctionType]:
    found = [unwrapped(kind.forward)]
    for function in found:
        methods = (getattr(kind, name, None) for name in function.__code__.co_names if not hasattr(nn.Module, name))
        called = [*functions_called(function).values(), *(one for one in methods if isinstance(one, FunctionType))]
        found += [one for one in dict.fromkeys(map(unwrapped, called)) if one not in found]
    return found


def weights_read(module: nn.Module) -> set[str]:
    """The children whose weight's values the module's code reads for itself."""
    chains = _attribute_chains(module)
    return {chain[0] for chain in chains if chain[1:2] == ["weight"] and not set(chain[2:3]) & set(_METADATA)}


def is_only_read(module: nn.Module, child: str) -> bool:
    """Whether the module's code reads this child's weight, and never calls the child."""
    return child in weights_read(module) and [child] not in _attribute_chains(module)


def _attribute_chains(module: nn.Module) -> list[list[str]]:
    """For `self.out_proj.weight`, the chain is out_proj and weight."""
    return [chain for function in code_of(module) for chain in _chains_in(function)]


@cache
def _chains_in(function: FunctionType) -> list[list[str]]:
    chains: list[list[str]] = [[]]
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
        elif chains[-1] and instruction.opname != "EXTENDED_ARG":
            chains.append([])
    return chains


def rebound(function: Any, replacements: dict[str, Callable]) -> Callable:
    """A copy of `function`, decorators included, that finds `replacements` under those global names."""
    names = function.__globals__
    cells = function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        names = names | replacements
    else:
        inner = CellType(rebound(wrapped, replacements))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
