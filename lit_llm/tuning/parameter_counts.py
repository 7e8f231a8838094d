"""The parameter counts of a tuned model: total, trained, quantised, and by part."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel

from lit_llm.model.layers import layers_of, weights_outside
from lit_llm.model.towers import weights_aside
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.base import Tuning, tuned


@dataclass(frozen=True)
class ParameterCounts:
    """Numbers of parameters, before sharding and quantising.

    Attributes:
        active: The most parameters that train at once.
        quantized: The parameters that are on the device in `bits` bits while `active` parameters train.
        layer: The parameters of the largest layer.
        outside: The parameters outside the layers: embeddings, head and final norm.
        experts: The parameters of routed experts.
        towers: The parameters that text never reaches. They stay on the CPU, and are in no other count.
    """

    total: int
    trained: int
    active: int
    quantized: int
    bits: int
    layer: int
    outside: int
    experts: int
    towers: int = 0

    @classmethod
    def of(cls, model: PreTrainedModel, active: ActiveSet) -> Self:
        quantized, bits = active.quantization()
        return cls(
            total=sum(weight.numel() for weight in model.parameters()),
            trained=sum(weight.numel() for weight in active.trainable.values()),
            active=active.most_active(),
            quantized=quantized,
            bits=bits,
            layer=max((sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(model)), default=0),
            outside=sum(weight.numel() for weight in weights_outside(model)),
            experts=sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name),
            towers=sum(weight.numel() for weight in weights_aside(model)),
        )


def count_parameters(meta_model: PreTrainedModel, tuning: Tuning, seed: int) -> tuple[ParameterCounts, ActiveSet]:
    """Apply `tuning` to a meta-device model, and count its parameters."""
    model, _ = tuned(meta_model, tuning, [])
    active = tuning.active_set(model, seed)
    return ParameterCounts.of(model, active), active
