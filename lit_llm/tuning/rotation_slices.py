"""Slices of rows, in which the embeddings and the head take their turns.

A sliced table stays one frozen parameter of the model, so validation, checkpoints and exports know of no slices. Each
slice is a parameter of the optimizer alone. It is read from its table before a step, and written back after the step.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lit_llm.model.quantized_tensor import QuantizedTensor
from lit_llm.model.sliced_weight import SlicedWeight, Slices


@dataclass(eq=False)
class TableSlice:
    """`owners` are the modules whose `weight` is the table, or its quantised copy."""

    table: nn.Parameter
    owners: list[nn.Module]
    rows: slice

    def __post_init__(self) -> None:
        self.weight = nn.Parameter(self._placeholder())

    def read(self, device: torch.device) -> None:
        """Where the table is on `device`, the slice shares its memory."""
        self.weight.data = self.table.data[self.rows].to(device)

    def write(self) -> None:
        self.table.data[self.rows] = self.weight.data
        in_model = self.owners[0].weight
        if isinstance(in_model, QuantizedTensor):
            in_model.quantized.quantize_rows(self.rows, self.weight)

    def release(self) -> None:
        self.weight.grad = None
        self.weight.data = self._placeholder()

    def _placeholder(self) -> torch.Tensor:
        """It has the slice's shape, and takes no memory."""
        return self.table.data.new_zeros(()).expand_as(self.table.data[self.rows])


class ActiveSlices(nn.Module):
    """Shows the active slices to DDP as parameters. They are in no state dict, since their tables are."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[TableSlice] = []
        self.weights = nn.ParameterList()
        self.register_load_state_dict_post_hook(_excuse_missing_slices)

    def hold(self, parts: list[TableSlice]) -> None:
        self.parts = parts
        self.weights = nn.ParameterList(part.weight for part in parts)

    def state_dict(self, *, destination: Any = None, **_: Any) -> Any:
        return {} if destination is None else destination

    def by_owner(self) -> dict[nn.Module, Slices]:
        found: dict[nn.Module, Slices] = {}
        for part in self.parts:
            for owner in part.owners:
                found.setdefault(owner, []).append((part.rows, part.weight))
        return found

    @contextmanager
    def taking_gradients(self) -> Iterator[None]:
        """Context in which the gradients of the tables' active rows go to the slices."""
        with ExitStack() as stack:
            for owner, slices in self.by_owner().items():
                # An instance attribute hides the parameter. A working weight may do so already.
                attributes = vars(owner)
                if "weight" in attributes:
                    stack.callback(attributes.update, weight=owner.weight)
                else:
                    stack.callback(attributes.pop, "weight")
                attributes["weight"] = SlicedWeight(owner.weight, slices)  # type: ignore[arg-type]
            yield


def _excuse_missing_slices(slices: ActiveSlices, keys: Any) -> None:
    """The hook runs just after the slices were looked for, so theirs are the last keys."""
    del keys.missing_keys[len(keys.missing_keys) - len(slices.parts) :]


def replace_tables(optimizer: Optimizer, parts: Iterable[TableSlice]) -> None:
    """Give the optimizer each table's slices, in the table's place."""
    replacements: dict[nn.Parameter, list[nn.Parameter]] = {}
    for part in parts:
        replacements.setdefault(part.table, []).append(part.weight)
        replacements[part.weight] = []  # an optimizer of all the module's parameters has the active slices already
    for group in optimizer.param_groups:
        group["params"][:] = [new for old in group["params"] for new in replacements.get(old, [old])]
    for weight in replacements:
        optimizer.state.pop(weight, None)
