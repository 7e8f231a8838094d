"""Copies a model that has been trained."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def copy_with(model: nn.Module, replacements: Mapping[int, Tensor]) -> Any:
    """A deep copy, in which each tensor whose id is in `replacements` is replaced.

    Some recurrent layers keep their last state, with its graph, which `deepcopy` refuses. The copy has it detached.
    """
    attributes = (value for part in model.modules() for value in vars(part).values())
    states = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(model, states | dict(replacements))
