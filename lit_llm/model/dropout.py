"""Switches dropout off, and leaves gradient checkpointing on."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    # A layer checkpoints only in training mode, so those that do stay in it, with any rates of their own at 0.
    modes = {module: module.training for module in model.modules()}
    layers = [one for one in modes if isinstance(one, GradientCheckpointingLayer) and one.gradient_checkpointing]
    rates = [
        (owner, name, rate)
        for owner in (*layers, model.config.get_text_config())
        for name, rate in vars(owner).items()
        if "drop" in name and isinstance(rate, float) and rate
    ]
    for module in modes.keys() - layers:
        module.training = False
    for owner, name, _ in rates:
        setattr(owner, name, 0.0)
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for owner, name, rate in rates:
            setattr(owner, name, rate)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
