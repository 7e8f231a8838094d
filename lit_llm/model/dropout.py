"""Switches dropout off, and leaves gradient checkpointing on."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel


@contextmanager
def in_eval_mode(model: nn.Module, excluded: Collection[nn.Module] = ()) -> Iterator[None]:
    """Context in which all modules but the `excluded` are in eval mode. Each then returns to its own mode."""
    switched = [module for module in model.modules() if module.training and module not in excluded]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True


@contextmanager
def without_dropout(model: PreTrainedModel) -> Iterator[None]:
    # A layer checkpoints only in training mode. So checkpointed layers stay in that mode, with dropout rates of 0.
    layers = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    checkpointed = {layer for layer in layers if layer.gradient_checkpointing}
    rates = [
        (owner, name, rate)
        for owner in (*checkpointed, model.config.get_text_config())
        for name, rate in vars(owner).items()
        if "drop" in name and isinstance(rate, float) and rate
    ]
    for owner, name, _ in rates:
        setattr(owner, name, 0.0)
    try:
        with in_eval_mode(model, excluded=checkpointed):
            yield
    finally:
        for owner, name, rate in rates:
            setattr(owner, name, rate)
