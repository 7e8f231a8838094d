"""Finds a model's recurrent mixers, and has them compute over a prefix tree.

A mixer's projections, gates and norms treat each token by itself, so its own code runs once over the whole row. Only
the functions that look back along the row are replaced: the short convolution, and the scan of a gated delta net or of
Mamba-2. Each is recognised by its parameters, whatever family has copied it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import MethodType
from typing import Any

from torch import nn

from lit_llm.model.architecture import text_model
from lit_llm.model.code import code_of, functions_called, rebound, unwrapped
from lit_llm.model.kernels.recurrence import DELTA_RULE, MAMBA_2, Scan, ScanKernel, tree_convolution, tree_scan

_CONVOLUTION = {"conv1d", "hidden_states", "cache"}
_CONVOLUTION_AND_SCAN = {"conv1d_weight", "outproj_weight"}


def mixers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in text_model(model).modules() if is_mixer(module)]


def is_mixer(module: nn.Module) -> bool:
    """Whether the module itself carries a state or a convolution's window from token to token."""
    convolves = any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children())
    return convolves and not hasattr(module, "base_layer")


def is_purely_recurrent(model: nn.Module) -> bool:
    attends = any(type(part).__name__.endswith("Attention") and not is_mixer(part) for part in model.modules())
    return not attends and bool(mixers_of(model))


def takes_trees(mixer: nn.Module) -> bool:
    """Whether its code looks back only through functions that have a version for trees. The self-check verifies it."""
    code = code_of(mixer)
    convolves = any(_parameters(function) >= _CONVOLUTION for function in code)
    has_state = any("get_recurrent_state" in function.__code__.co_names for function in code)
    return convolves and (scan_of(mixer) is not None or not has_state)


def scan_of(mixer: nn.Module) -> Scan | None:
    """None for a mixer that only convolves."""
    return next(filter(None, map(_scan_in, code_of(mixer))), None)


def missing_kernels(model: nn.Module) -> list[Scan]:
    """The model's kinds of scan whose CUDA kernels are not installed."""
    scans = dict.fromkeys(filter(None, map(scan_of, mixers_of(model))))
    return [scan for scan in scans if not is_installed(scan)]


@cache
def is_installed(scan: Scan) -> bool:
    try:
        import_module(f"{scan.package}.ops")
    except Exception:  # as transformers does, which then runs its reference code
        return False
    return True


@contextmanager
def mixing_trees(model: nn.Module, kernel: ScanKernel) -> Iterator[None]:
    """Context in which the model's mixers follow the `prefix_tree` that they are given, forward and backward."""
    mixers = [module for module in mixers_of(model) if "forward" not in vars(module)]
    for mixer in mixers:
        mixer.forward = MethodType(_for_trees(type(mixer).forward, kernel), mixer)
    try:
        yield
    finally:
        for mixer in mixers:
            del mixer.forward


@cache
def _for_trees(function: Callable, kernel: ScanKernel) -> Callable:
    """The version of a mixer's `forward`, or of a function that it calls, that follows a prefix tree."""
    scan = _scan_in(function)
    if scan:
        return partial(tree_scan, scan, kernel, function)
    if _parameters(function) >= _CONVOLUTION:
        return partial(tree_convolution, function)
    if _parameters(function) >= _CONVOLUTION_AND_SCAN:
        return _decline
    called = functions_called(function)
    versions = {name: _for_trees(one, kernel) for name, one in called.items() if one is not function}
    replacements = {name: version for name, version in versions.items() if version is not called[name]}
    return rebound(unwrapped(function), replacements) if replacements else function


def _decline(*_: Any, **__: Any) -> None:
    """Mamba-2's kernel for the whole mixer takes no tree. Given None, the mixer calls its parts one by one."""


def _scan_in(function: Callable) -> Scan | None:
    return next((scan for scan in (DELTA_RULE, MAMBA_2) if _parameters(function) >= scan.parameters), None)


@cache
def _parameters(function: Callable) -> set[str]:
    return set(inspect.signature(unwrapped(function)).parameters)
