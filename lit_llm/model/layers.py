"""A model's stack of layers, and ways to work with a model that does not fit on the device."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.model.architecture import text_model

Settle = Callable[[nn.Parameter, torch.device], None]  # moves a weight to a device, in the dtype that it computes in


def layers_of(model: nn.Module) -> nn.ModuleList:
    """The list of modules that holds most of the text model's weights, which is the stack whatever its name."""
    lists = [module for module in text_model(model).modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def weights_outside(model: nn.Module) -> list[nn.Parameter]:
    """The weights that belong to no layer: embeddings, head and final norm."""
    inside = set(layers_of(model).parameters())
    return [weight for weight in model.parameters() if weight not in inside]


def checkpoint_layers(model: PreTrainedModel, every: int, name: str, **options: Any) -> None:
    """Gradient checkpointing for every Nth layer, or with 0 for none. `options` go to torch's `checkpoint`."""
    if every:
        require(model.supports_gradient_checkpointing, f"{name} has no gradient checkpointing")
        model.activation_checkpointing_enable({"use_reentrant": False, **options}, int(every))
        model.disable_input_require_grads()  # only the re-entrant kind needs that extra backward work


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


@contextmanager
def _on_device(weights: list[nn.Parameter], device: torch.device, settle: Settle) -> Iterator[None]:
    originals = [weight.data for weight in weights]
    for weight in weights:
        settle(weight, device)
    try:
        yield
    finally:
        for weight, data in zip(weights, originals, strict=True):
            weight.data = data


@contextmanager
def streamed(model: nn.Module, device: torch.device, settle: Settle) -> Iterator[None]:
    """Context in which a model in CPU memory runs forward on `device`, which holds one layer at a time."""
    with ExitStack() as stack, ExitStack() as current_layer:

        def load_layer(layer: nn.Module, _: Any) -> None:
            current_layer.close()
            current_layer.enter_context(_on_device(list(layer.parameters()), device, settle))

        move_buffers(model, device)
        stack.enter_context(_on_device(weights_outside(model), device, settle))
        for layer in layers_of(model):
            stack.enter_context(layer.register_forward_pre_hook(load_layer))
        yield


def excerpt(model: PreTrainedModel) -> PreTrainedModel:
    """A model of the same weights, with only as many of the first layers as it takes to have one of each kind."""
    layers = layers_of(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(kind, list(layer.state_dict())) for kind, layer in zip(types, layers, strict=False)]
    shared = {id(weight): weight for weight in model.parameters()}
    shorter = copy.deepcopy(model, shared)
    kept = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    del layers_of(shorter)[kept:]
    return shorter
