"""The tuning of a second model, such as a teacher, of which nothing trains."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, Self

from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.extras import require_package
from lit_llm.model.loading import ModelSource
from lit_llm.model.prequantized import Prequantized
from lit_llm.model.quantized_tensor import Bits
from lit_llm.run_folder import RunFolder
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.base import Tuning
from lit_llm.tuning.parameter_counts import ParameterCounts, count_parameters
from lit_llm.tuning.qlora import OnQuantizedBase

Quantize = Literal["int4", "int8"]
_BITS: dict[str | None, Bits] = {"int4": 4, "int8": 8}


@dataclass(frozen=True)
class Frozen(Tuning):
    """Train nothing. This is for a second model, and not for the policy.

    Attributes:
        quantize: Keep the layers in 4 bits (NF4) or in 8.
        prequantized: Of the model's files, if their quantised layers are kept.
    """

    quantize: Quantize | None = None
    prequantized: Prequantized | None = None

    freezes_base: ClassVar[bool] = True

    @property
    def quantizes(self) -> bool:
        return self.quantize is not None or self.keeps_prequantized

    @property
    def keeps_prequantized(self) -> bool:
        return self.prequantized is not None

    def for_source(self, source: ModelSource) -> Self:
        found = source.prequantized
        has_other_bits = found and self.quantize and _BITS[self.quantize] != found.bits
        return replace(self, prequantized=None if has_other_bits else found)

    def apply(self, model: PreTrainedModel, new_tokens: list[int]) -> PreTrainedModel:
        return model.requires_grad_(False)

    def active_set(self, model: PreTrainedModel, seed: int) -> ActiveSet:
        if self.prequantized:
            return OnQuantizedBase(model, self.prequantized.bits, only=self.prequantized)
        return OnQuantizedBase(model, _BITS[self.quantize]) if self.quantize else ActiveSet(model)


@dataclass(frozen=True)
class FrozenSettings:
    """All that is known of a frozen model before its weights are loaded.

    Attributes:
        role: What messages call it, such as "teacher".
        quantize_setting: The module's argument that quantises it, if there is one, for advice on memory.
    """

    source: ModelSource
    given_tuning: Frozen
    role: str
    quantize_setting: str | None = None

    def __post_init__(self) -> None:
        quantize = self.given_tuning.quantize
        setting = self.quantize_setting or "quantize"
        require(quantize in (None, *_BITS), f"{setting} is int4 or int8, not {quantize}")
        if quantize:
            require_package("bitsandbytes", setting)
        folder = Path(self.source.name)
        is_run_or_adapter = RunFolder(folder).model.is_dir() or (folder / "adapter_config.json").is_file()
        problem = f"the {self.role} {folder} is a run folder or an adapter"
        is_model = (folder / "config.json").is_file()
        require(is_model or not is_run_or_adapter, f"{problem}; name a whole model, such as a run's model/ folder")

    @property
    def tuning(self) -> Frozen:
        return self.given_tuning.for_source(self.source)

    @cached_property
    def counts(self) -> ParameterCounts:
        return count_parameters(self.source.meta_model(), self.tuning, seed=0)[0]
