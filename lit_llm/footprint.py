"""How much memory a run takes on each device, worked out from shapes alone."""

import math
from dataclasses import dataclass, replace
from typing import Self

from transformers import PreTrainedConfig, PreTrainedModel

from lit_llm.launch import PASSES_PER_STAGE, Division, Launch
from lit_llm.model.layers import layers_of, weights_outside
from lit_llm.model.scoring import CHUNK_LOGITS
from lit_llm.optim import ADAMW_8BIT, OptimizerOptions
from lit_llm.tuning import Tuning
from lit_llm.tuning.active import ActiveSet

# Off a GPU, longer rows are no faster, and take memory that other programs want.
_HOST_TOKENS = 1024
_LEAST_TOKENS, _MOST_TOKENS = 512, 16384
_CUDA_CONTEXT = 1e9
# What an allocator holds for each byte of activations. The host's is measured; CUDA's is a guess.
_SLACK = {"cpu": 1.35, "cuda": 1.1}


@dataclass(frozen=True)
class Census:
    """A model's weights, counted before they are sharded or packed.

    Attributes:
        active: The most that train at once.
        packed: Those that are on the device in `bits` bits while that many train.
        layer: Those of the largest layer.
        outside: Those of no layer.
        experts: Those of routed experts.
    """

    total: int
    trained: int
    active: int
    packed: int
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
            *active.packing(),
            max(layers, default=0),
            sum(weight.numel() for weight in weights_outside(model)),
            sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name),
        )


@dataclass(frozen=True)
class Footprint:
    config: PreTrainedConfig
    census: Census
    tuning: Tuning
    optimizer: OptimizerOptions
    checkpointing: int  # N for every Nth layer, or 0 for none
    launch: Launch
    division: Division

    def parts(self, tokens: int, runtime: float | None = None) -> dict[str, float]:
        """Bytes by part, for a pass of `tokens`. `runtime` is what the process takes with no model, on a host."""
        return self._state() | {
            "activations": tokens * self._per_token() + self._casts(),
            "scoring": self._scoring(tokens),
            "runtime": _CUDA_CONTEXT if runtime is None else runtime,
        }

    def fitting_tokens(self, memory: float) -> int:
        """A good `micro_batch_tokens` for a device of this size. It never depends on what is free, which varies."""
        if self.launch.device != "cuda":
            return _HOST_TOKENS
        tokens = int((0.85 * memory - sum(self.parts(_LEAST_TOKENS).values())) / self._per_token())
        return min(max(tokens // _LEAST_TOKENS + 1, 1) * _LEAST_TOKENS, _MOST_TOKENS)

    @property
    def stretch(self) -> int:
        """How many times `fitting_tokens` a pass may take if that saves work. Only a GPU's are all that fits."""
        return 1 if self.launch.device == "cuda" else 2

    def checkpoint_bytes(self) -> float:
        saved = self.census.trained if self.tuning.freezes_base else self.census.total
        return saved * self._trained_bytes + self.census.active * self._moment_bytes

    def advice(self, tokens: int, runtime: float | None = None) -> list[str]:
        """What to change to take less, beginning with what leaves the result as it is."""
        now, census = self.parts(tokens, runtime), self.census
        changes = []
        if self.checkpointing != 1:
            saved = now["activations"] - replace(self, checkpointing=1).parts(tokens)["activations"]
            changes.append(f"set model.gradient_checkpointing to true, which saves {gigabytes(saved)}")
        saved = tokens * self._per_token() / 2
        changes.append(
            f"lower data.micro_batch_tokens and max_length to {tokens // 2:,}, which saves {gigabytes(saved)}"
        )
        state = gigabytes(now["weights"] + now["gradients"] + now["optimizer"])
        if self.division.weights == 1 and not self.tuning.quantizes:
            changes.append(f"shard {state} of weights and their state over several devices, with fsdp or zero3")
        elif self.division.weights > 1:
            changes.append(f"add devices or offload to the host, for {state} of weights and their state")
        if census.active == census.total:
            changes.append("train less at a time, with the tuning LoRA or Rotation")
        elif not self.tuning.freezes_base:
            changes.append("lower max_active_params" + ("" if census.packed else ", or set quantize_inactive"))
        elif not census.packed:
            changes.append("quantise the frozen base, with LoRA's quantize: int4")
        return changes

    @property
    def _trained_bytes(self) -> int:
        return 2 if self.launch.precision == "bf16-true" else 4

    @property
    def _computing_bytes(self) -> int:
        return 4 if self.launch.precision == "32-true" else 2

    @property
    def _resting_bytes(self) -> int:
        """Of a weight that is neither active nor packed."""
        is_halved = self.launch.precision == "bf16-mixed" and (self.tuning.freezes_base or self.division.masters)
        return 2 if is_halved else self._trained_bytes

    @property
    def _moment_bytes(self) -> int:
        name = self.optimizer.name.lower()
        if name == "sgd":
            return self._trained_bytes * bool(self.optimizer.momentum)
        return 2 if name == ADAMW_8BIT else 2 * self._trained_bytes

    @property
    def _layers_computed_again(self) -> int:
        layers = self.config.get_text_config().num_hidden_layers
        return math.ceil(layers / self.checkpointing) if self.checkpointing else 0

    def _state(self) -> dict[str, float]:
        census, division = self.census, self.division
        resting = census.total - census.active - census.packed
        active_bytes = self._computing_bytes if division.masters else self._trained_bytes
        weights = census.active * active_bytes + resting * self._resting_bytes + census.packed * census.bits / 8
        gradients = census.active * self._trained_bytes
        moments = census.active * (self._moment_bytes + 4 * division.masters)
        # Every stage has the embeddings, and every holder of experts all that is no expert.
        stack = census.total - census.outside
        in_stack = census.experts + (stack - census.experts) * division.expert
        copies = (in_stack + census.outside * division.expert * division.stages) / census.total
        # A layer computes while the next arrives, and the embeddings stay throughout; each with its gradient.
        layer = census.layer * in_stack / max(stack, 1) / division.expert
        gathered = (2 * layer + census.outside) / division.tensor * self._computing_bytes * division.gathers
        return {
            "weights": weights * copies / division.weights + gathered,
            "gradients": gradients * copies / division.gradients + gathered * census.active / census.total,
            "optimizer": moments * copies / division.optimizer,
        }

    def _per_token(self) -> float:
        """What one token keeps for the backward pass."""
        config = self.config.get_text_config()
        width, layers = config.hidden_size, config.num_hidden_layers
        heads = _number(config, "num_attention_heads", 1)
        head = _number(config, "head_dim", width // heads)
        attention = 2 * head * (heads + _number(config, "num_key_value_heads", heads))
        experts = _number(config, "num_experts_per_tok", 0)
        inner = _number(config, "moe_intermediate_size", _number(config, "intermediate_size", 4 * width))
        mlp = max(experts, 1) * 4 * inner + experts * 2 * width
        # Norms work in fp32 in any precision. A product keeps its input only if its weight, or an adapter, trains.
        norms, inputs = 4 * width * 4, 2 * width + heads * head + max(experts, 1) * inner
        keeping = 1 if self.tuning.freezes_base else self.census.active / self.census.total
        products = attention + mlp - max(experts, 1) * inner + keeping * inputs
        layer = norms + products * self._computing_bytes / (1 if experts else self.division.tensor)
        # A pipeline's first stage has a share of the layers, but as many passes under way as there are stages.
        again = self._layers_computed_again
        kept = again * width * 4 + (layers - again + 2 * bool(again)) * layer
        if self.division.stages > 1:  # what arrives and what goes back, in fp32
            kept += PASSES_PER_STAGE * self.division.stages * 8 * width
        return kept / self.division.context * _SLACK.get(self.launch.device, _SLACK["cpu"])

    def _casts(self) -> float:
        if self._resting_bytes == self._computing_bytes or not self.division.casts:
            return 0
        kept = 1 - self._layers_computed_again / max(self.config.get_text_config().num_hidden_layers, 1)
        return 2 * max(self.census.layer, kept * (self.census.total - self.census.packed))

    def _scoring(self, tokens: int) -> float:
        """A chunk of logits in two forms, and two gradients of the head that are not yet added up."""
        config = self.config.get_text_config()
        chunk = min(CHUNK_LOGITS.get(self.launch.device, CHUNK_LOGITS["cpu"]), tokens * config.vocab_size)
        return 8 * chunk + (0 if self.tuning.freezes_base else 8 * config.vocab_size * config.hidden_size)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.0f} MB"


def _number(config: PreTrainedConfig, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else default
