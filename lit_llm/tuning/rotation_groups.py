"""Divides a model's weights into the groups that rotation trains in turn."""

import math
from dataclasses import dataclass
from itertools import pairwise

from torch import nn
from transformers import PreTrainedModel

from lit_llm.model.layers import layers_of
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.tuning.rotation_slices import TableSlice


@dataclass(eq=False)
class Group:
    name: str
    weights: list[nn.Parameter]
    part: TableSlice | None = None  # if the group is a slice of a table

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.weights)


def groups_of(model: PreTrainedModel, non_linear: bool) -> list[Group]:
    """From the bottom up: the embeddings, each layer's attention and its MLP, and the head.

    A norm joins a group that it feeds. A tied weight is in the first group that has it. Without `non_linear`, the
    groups hold only the layers' matrices and their biases.
    """
    names = {module: name for name, module in model.named_modules()}
    stack = [group for layer in layers_of(model) for group in _of_layer(layer, names[layer], non_linear)]
    if non_linear:
        in_stack = {weight for group in stack for weight in group.weights}
        embeddings = [one for one in model.modules() if isinstance(one, nn.Embedding) and one.weight not in in_stack]
        rest = [weight for weight in model.parameters() if weight not in in_stack]
        stack = [
            Group("embeddings", [weight for module in embeddings for weight in module.parameters()]),
            *stack,
            Group("head", rest),
        ]
    if hasattr(model, PROJECTOR):
        stack.insert(0, Group("projector", list(getattr(model, PROJECTOR).parameters())))
    seen: set[nn.Parameter] = set()
    for group in stack:
        group.weights = [one for one in dict.fromkeys(group.weights) if one.requires_grad and one not in seen]
        seen.update(group.weights)
    if non_linear and len(stack) > 2 and all(weight.ndim < 2 for weight in stack[-1].weights):
        stack[-2].weights += stack.pop().weights  # of a tied head, only the final norm is left
    return [group for group in stack if group.weights]


def with_slices(groups: list[Group], model: PreTrainedModel) -> list[Group]:
    """`groups`, with the embeddings and the head cut into slices that are no larger than the largest other group."""
    owners = _owners_of_tables(model)
    others = [Group(group.name, [one for one in group.weights if one not in owners]) for group in groups]
    most = max((group.size for group in others), default=0)
    divided = []
    for group, rest in zip(groups, others, strict=True):
        if group.size <= most:
            divided.append(group)
            continue
        tables = [weight for weight in group.weights if weight in owners]
        divided += [one for table in tables for one in _slices(group.name, table, owners[table], most)]
        divided += [rest] if rest.weights else []
    return divided


def _owners_of_tables(model: PreTrainedModel) -> dict[nn.Parameter, list[nn.Module]]:
    """For the weight of each embedding and of the head, the modules that have it.

    A table that any other module has too is left out, since that module's gradient would not reach the slices.
    """
    head = model.get_output_embeddings()
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    held_otherwise: set[nn.Parameter] = set()
    for module in model.modules():
        has_table = isinstance(module, nn.Embedding) or (module is head and isinstance(head, nn.Linear))
        for name, weight in module.named_parameters(recurse=False):
            if has_table and name == "weight":
                owners.setdefault(weight, []).append(module)
            else:
                held_otherwise.add(weight)
    return {table: modules for table, modules in owners.items() if table not in held_otherwise}


def _slices(name: str, table: nn.Parameter, owners: list[nn.Module], most: int) -> list[Group]:
    rows, width = table.shape
    count = math.ceil(rows / max(most // width, 1))
    if count == 1:
        return [Group(name, [table])]
    bounds = [rows * number // count for number in range(count + 1)]
    parts = [TableSlice(table, owners, slice(start, stop)) for start, stop in pairwise(bounds)]
    return [Group(f"{name}[{part.rows.start}:{part.rows.stop}]", [part.weight], part) for part in parts]


def _of_layer(layer: nn.Module, prefix: str, non_linear: bool) -> list[Group]:
    parts = {name: part for name, part in layer.named_children() if _has_matrix(part)} or {"": layer}
    groups = [Group(f"{prefix}.{name}".rstrip("."), _weights(part, non_linear)) for name, part in parts.items()]
    if non_linear:
        grouped = {weight for group in groups for weight in group.weights}
        for name, weight in layer.named_parameters():
            if weight not in grouped:
                feeds_mlp = any(word in name for word in ("post", "ln_2", "ffn", "feedforward", "final"))
                groups[-1 if feeds_mlp else 0].weights.append(weight)
    return groups


def _weights(part: nn.Module, non_linear: bool) -> list[nn.Parameter]:
    owners = [module for module in part.modules() if non_linear or _has_matrix(module, recurse=False)]
    return [weight for module in owners for weight in module.parameters(recurse=False)]


def _has_matrix(module: nn.Module, recurse: bool = True) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters(recurse))
