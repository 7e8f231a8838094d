"""The sizes of a model-parallel layout, and what each of them must divide."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from transformers import PreTrainedConfig

from lit_llm.errors import require
from lit_llm.model.config import expert_count, layer_configs
from lit_llm.strategies.parallel import tensor as tensor_parallel


@dataclass(frozen=True)
class Sizes:
    data: int | None
    tensor: int
    expert: int
    context: int
    pipeline: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            require(size is None or size >= 1, f"the {name}-parallel size must be at least 1, not {size}")

    @property
    def model_ranks(self) -> int:
        """The number of ranks that work on the same micro-batches."""
        return self.tensor * self.expert * self.context * self.pipeline

    def require_fit(self, config: PreTrainedConfig, ranks: int) -> None:
        problems = dict.fromkeys(self._problems(config.get_text_config(), ranks))
        require(not problems, "; ".join(problems))

    def _problems(self, config: PreTrainedConfig, ranks: int) -> Iterator[str]:
        needed = self.model_ranks * (self.data or 1)
        if ranks % self.model_ranks or (self.data and needed != ranks):
            product = " x ".join(f"{name} {size}" for name, size in vars(self).items() if size and size > 1)
            counts = needed if self.data else f"{needed}, {2 * needed}, {3 * needed}, ..."
            yield (
                f"{product or 'data 1'} does not fit {ranks} devices: use {counts} devices, "
                f"or sizes whose product is one of {_divisors(ranks)}"
            )
        heads = math.gcd(*(getattr(layer, "num_attention_heads", 1) for layer in layer_configs(config)))
        experts = expert_count(config)
        if self.tensor > 1:
            if reason := tensor_parallel.obstacle(config):
                yield f"a {config.model_type} model cannot be tensor parallel: {reason}"
            for layer in layer_configs(config):
                counts_of = {
                    "attention heads": heads,
                    "key-value heads": getattr(layer, "num_key_value_heads", None) or heads,
                    "MLP columns": getattr(layer, "intermediate_size", None),
                }
                yield from _dividing("tensor", self.tensor, {what: one for what, one in counts_of.items() if one})
        if heads % self.tensor == 0:
            yield from _dividing("context", self.context, {"attention heads on a rank": heads // self.tensor})
        if self.expert > 1 and not experts:
            yield f"expert {self.expert} needs a mixture of experts, which a {config.model_type} model is not; use 1"
        elif experts and experts % self.tensor:
            yield from _dividing("tensor", self.tensor, {"experts": experts})
        elif experts:
            yield from _dividing("expert", self.expert, {"experts on a rank": experts // self.tensor})
        yield from _dividing("pipeline", self.pipeline, {"layers": config.num_hidden_layers})
        if self.pipeline > 1 and not getattr(config, "base_model_pp_plan", None):
            yield f"a {config.model_type} model cannot be pipeline parallel: transformers has no plan for it"


def _dividing(name: str, size: int, counts: dict[str, int]) -> Iterator[str]:
    if failing := [f"{count} {what}" for what, count in counts.items() if count % size]:
        working = _divisors(*counts.values())
        yield f"{name} {size} does not divide {' or '.join(failing)}; sizes that would work: {working}"


def _divisors(*counts: int) -> str:
    return ", ".join(str(size) for size in range(1, min(counts) + 1) if not any(count % size for count in counts))
