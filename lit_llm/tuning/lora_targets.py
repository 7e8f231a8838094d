"""The layers that LoRA adapts by default, found from a model's structure, and the layers that a user's names mean."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import nn
from torch.func import functional_call
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_llm.compat.transformers import misnamed_on_loading
from lit_llm.model.architecture import text_only_view
from lit_llm.model.code import is_only_read, weights_read
from lit_llm.model.mixers import is_mixer
from lit_llm.model.towers import is_indexer, is_within, tower_names

ROUTERS = "routers"
READ_DIRECTLY = "a kernel reads the weight directly"
NOT_A_MATMUL = "not one matmul"
NOT_LOADABLE = "peft could not load the adapter again"
NO_GRADIENT = "no gradient reaches it"


@dataclass
class DefaultTargets:
    """By their full names.

    Attributes:
        linears: The text model's linear layers, without the head.
        experts: The parameters that stack a matrix for each routed expert.
        left_out: Each other linear layer or router of the text model, with the reason.
    """

    linears: list[str] = field(default_factory=list)
    experts: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        targets = cls()
        head = model.get_output_embeddings()
        for name, module in _in_text(model):
            if module is head or is_within(name, targets.left_out):
                continue
            parent = model.get_submodule(name.rpartition(".")[0])
            reason = _why_left_out(name.rpartition(".")[2], module, parent)
            if reason:
                targets.left_out[name] = reason
            elif isinstance(module, nn.Linear | Conv1D):
                targets.linears.append(name)
            elif "expert" in f"{name} {type(module).__name__}".lower():
                stacked = (own for own, weight in module.named_parameters(recurse=False) if weight.ndim == 3)
                targets.experts += [f"{name}.{own}" for own in stacked if "bias" not in own]
        targets.left_out |= dict.fromkeys(misnamed_on_loading(model, targets.linears), NOT_LOADABLE)
        targets.linears = [name for name in targets.linears if name not in targets.left_out]
        return targets


def text_names(model: PreTrainedModel) -> dict[str, list[str]]:
    """For each module outside the towers: its name, and its name in the class that has the text model alone."""
    view = text_only_view(model)
    in_view = {module: name for name, module in view.named_modules()} if view else {}
    return {name: [name, in_view.get(module, name)] for name, module in _in_text(model)}


def _in_text(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module]]:
    towers = tower_names(model)
    return ((name, module) for name, module in model.named_modules() if name and not is_within(name, towers))


def _why_left_out(name: str, module: nn.Module, parent: nn.Module) -> str | None:
    if _is_router(name, module, parent):
        return ROUTERS
    if is_indexer(module):
        return NO_GRADIENT
    if not isinstance(module, nn.Linear):
        return None
    if _is_read_directly(name, parent):
        return READ_DIRECTLY
    return None if _is_one_matmul(module) else NOT_A_MATMUL


def _is_read_directly(name: str, parent: nn.Module) -> bool:
    if not is_mixer(parent):
        return is_only_read(parent, name)
    # A recurrent mixer may call the layer on a CPU, and hand its weight to a fused kernel on a GPU.
    ends_mamba = name == "out_proj" and hasattr(parent, "D")  # peft refuses it even where no kernel does that
    return ends_mamba or name in weights_read(parent)


def _is_router(name: str, module: nn.Module, parent: nn.Module) -> bool:
    if next(module.parameters(), None) is None:
        return False
    is_beside_experts = any("expert" in sibling for sibling, _ in parent.named_children())
    weighs_shared_expert = getattr(module, "out_features", None) == 1
    is_named_so = "router" in name or type(module).__name__.endswith("Router")
    return is_named_so or (is_beside_experts and (name == "gate" or weighs_shared_expert))


def _is_one_matmul(linear: nn.Linear) -> bool:
    """A subclass may use its weight in another way, such as one block for each group of heads."""
    if type(linear).forward is nn.Linear.forward or type(linear.weight) is not nn.Parameter:
        return True
    weights = {name: torch.empty(weight.shape, device="meta") for name, weight in linear.named_parameters()}
    try:
        output = functional_call(linear, weights, torch.empty(1, 3, linear.in_features, device="meta"))
        return output.shape == (1, 3, linear.out_features)
    except Exception:  # whatever it needs beside its input, an adapter does not give it that
        return False
