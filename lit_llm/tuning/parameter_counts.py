"""How many weights a tuned model has, by what becomes of them."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel

from lit_llm.model.layers import layers_of, weights_outside
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.base import Tuning


@dataclass(frozen=True)
class ParameterCounts:
    """A model's weights, counted before they are sharded or packed.

    Attributes:
        active: The most that train at once.
        quantized: Those that are on the device in `bits` bits while that many train.
        layer: Those of the largest layer.
        outside: Those of no layer.
        experts: Those of routed experts.
    """

    total: int
    trained: int
    active: int
    quantized: int
    bits: int
    layer: int
    outside: int
    experts: int

    @classmethod
    def of(cls, model: PreTrainedModel, active: ActiveSet) -> Self:
        layers = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(model)]
        return cls(
            sum(weight.numel() for weight in model.parameters()),
            sum(weight.numel() for weight in active.trainable.values()),
            active.most_active(),
            *active.quantization(),
            max(layers, default=0),
            sum(weight.numel() for weight in weights_outside(model)),
            sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name),
        )


def count_parameters(meta_model: PreTrainedModel, tuning: Tuning, seed: int) -> tuple[ParameterCounts, ActiveSet]:
    """What `tuning` makes of a model that has no weights."""
    model = tuning.apply(meta_model, [])
    active = tuning.active_set(model, seed)
    return ParameterCounts.of(model, active), active
