"""The memory estimate for one device: the model's state by counting, and a micro-batch by tracing it."""

from dataclasses import dataclass
from functools import cached_property

from lit_llm.forecast.activations import Activations
from lit_llm.forecast.tracing import Tracer
from lit_llm.optim import ADAMW_8BIT, OptimizerOptions
from lit_llm.trainer_settings import MICRO_BATCHES_PER_STAGE, ShardingDegrees, TrainerSettings
from lit_llm.tuning import Tuning
from lit_llm.tuning.parameter_counts import ParameterCounts

# Off a GPU, longer micro-batches are no faster, and take memory that other programs want.
_CPU_TOKENS = 1024
_LEAST_TOKENS = 512
_MOST_TOKENS = 16384
_TOKENS_MULTIPLE = 256
SHARE_TO_FILL = 0.95  # of a GPU's memory by its data sheet, which for an H100 is 89% of what it has
_CUDA_CONTEXT = 1e9
# The gaps that an allocator leaves, as a share of what is allocated anew in each step.
# The CPU's is fitted to measurements; CUDA's is a guess.
_FRAGMENTATION = {"cpu": 0.33, "cuda": 0.1}


@dataclass(frozen=True)
class MemoryEstimate:
    tracer: Tracer
    counts: ParameterCounts
    optimizer: OptimizerOptions
    degrees: ShardingDegrees

    @property
    def trainer_settings(self) -> TrainerSettings:
        return self.tracer.trainer_settings

    @property
    def tuning(self) -> Tuning:
        return self.tracer.tuning

    def parts(self, tokens: int, runtime: float | None = None, accumulates: bool = True) -> dict[str, float]:
        """Bytes by part at the peak of a micro-batch of `tokens`.

        Args:
            runtime: On a CPU, what the process takes with no model.
            accumulates: If false, each step is one micro-batch, whose gradients take the place of its activations.
        """
        state = self.state()
        is_first = not accumulates and self.trainer_settings.ranks == 1 and not self.tracer.is_sharded
        usage = self._activations.of(tokens, is_first)
        peak = max(usage.peak - state["gradients"], 0) if is_first else usage.peak
        saved = min(usage.saved, peak)
        of_a_step = {
            "working_weights": usage.working_weights,
            "activations": (saved + self._pipeline_buffers(tokens)) / self.degrees.context,
            "scoring": peak - saved,
        }
        share = _FRAGMENTATION.get(self.trainer_settings.device, _FRAGMENTATION["cpu"])
        return {
            **state,
            **of_a_step,
            "fragmentation": share * (state["gradients"] + sum(of_a_step.values())),
            "runtime": _CUDA_CONTEXT if runtime is None else runtime,
        }

    @property
    def why_rough(self) -> str | None:
        """If the model has turned out not to be traceable, the reason. Its activations come from a rule of thumb."""
        return self._activations.why_rough

    def fitting_tokens(self, memory: float) -> int:
        """A good `micro_batch_tokens` for a device of this size. It never depends on what is free, which varies."""
        if self.trainer_settings.device != "cuda":
            return _CPU_TOKENS
        return max(self.most_tokens(SHARE_TO_FILL * memory), _LEAST_TOKENS)

    def most_tokens(self, room: float, runtime: float | None = None, most: int = _MOST_TOKENS) -> int:
        """Nearly the largest micro-batch that fits in `room` bytes, up to `most`. It is 0 if none does."""

        def needed(tokens: int) -> float:
            return sum(self.parts(tokens, runtime).values())

        if sum(self.state().values()) > room:
            return 0
        # The peak is close to a straight line in the tokens, so this takes three or four traces.
        least = min(_TOKENS_MULTIPLE, most)
        tokens = most
        while needed(tokens) > room:
            if needed(least) > room:
                return 0
            per_token = (needed(tokens) - needed(least)) / (tokens - least)
            tokens = least + int((room - needed(least)) / per_token) // _TOKENS_MULTIPLE * _TOKENS_MULTIPLE
        return tokens

    def checkpoint_bytes(self) -> float:
        saved = self.counts.trained if self.tuning.freezes_base else self.counts.total + self.counts.towers
        return saved * self._trained_bytes + self.counts.active * self._moment_bytes

    def update_bytes(self) -> float:
        """What a device reads and writes once a step: for the gradients' norm, to clip them, and in the optimizer."""
        norm = self._trained_bytes
        clipping = 2 * self._trained_bytes if self.trainer_settings.clip else 0
        optimizer = 3 * self._trained_bytes + 2 * self._moment_bytes
        return self.counts.active * (norm + clipping + optimizer) / self.degrees.optimizer

    def state(self) -> dict[str, float]:
        """Bytes of the weights, gradients and optimizer state, which no micro-batch changes."""
        counts = self.counts
        degrees = self.degrees
        resting = counts.total - counts.active - counts.quantized
        active_bytes = self._computing_bytes if degrees.masters else self._trained_bytes
        weights = counts.active * active_bytes + resting * self._resting_bytes + counts.quantized * counts.bits / 8
        gradients = counts.active * self._trained_bytes
        moments = counts.active * (self._moment_bytes + 4 * degrees.masters)
        # Every stage has the embeddings, and every holder of experts all that is no expert.
        stack = counts.total - counts.outside
        in_stack = counts.experts + (stack - counts.experts) * degrees.expert
        copies = (in_stack + counts.outside * degrees.expert * degrees.stages) / counts.total
        # A layer computes while the next arrives, and the embeddings stay throughout; each with its gradient.
        layer = counts.layer * in_stack / max(stack, 1) / degrees.expert
        share_quantized = counts.quantized / max(stack, 1)
        layer_bytes = layer * (share_quantized * counts.bits / 8 + (1 - share_quantized) * self._computing_bytes)
        gathered = (2 * layer_bytes + counts.outside * self._computing_bytes) / degrees.tensor * degrees.gathers
        frozen = sum(self._frozen_bytes(model.counts) for model in self.tracer.frozen_models)
        return {
            "weights": weights * copies / degrees.weights + gathered + frozen,
            "gradients": gradients * copies / degrees.gradients + gathered * counts.active / counts.total,
            "optimizer": moments * copies / degrees.optimizer,
        }

    def _frozen_bytes(self, counts: ParameterCounts) -> float:
        """Where the policy's weights are sharded, so are a frozen model's layers, over the ranks with other tokens."""
        degrees = self.degrees
        size = 2 if self.trainer_settings.precision.startswith("bf16") else 4
        stack = counts.total - counts.outside
        layers = (stack - counts.quantized) * size + counts.quantized * counts.bits / 8
        parts = degrees.weights / (degrees.tensor * degrees.expert * degrees.stages)
        gathered = 2 * layers * counts.layer / max(stack, 1) if degrees.gathers else 0
        return counts.outside * size + layers / parts + gathered

    @property
    def _trained_bytes(self) -> int:
        return 2 if self.trainer_settings.precision == "bf16-true" else 4

    @property
    def _computing_bytes(self) -> int:
        return 4 if self.trainer_settings.precision == "32-true" else 2

    @property
    def _resting_bytes(self) -> int:
        """Of a weight that is neither active nor quantised."""
        is_halved = self.trainer_settings.precision == "bf16-mixed" and (
            self.tuning.freezes_base or self.degrees.masters
        )
        return 2 if is_halved else self._trained_bytes

    @property
    def _moment_bytes(self) -> int:
        name = self.optimizer.name.lower()
        if name == "sgd":
            return self._trained_bytes * bool(self.optimizer.momentum)
        return 2 if name == ADAMW_8BIT else 2 * self._trained_bytes

    @cached_property
    def _activations(self) -> Activations:
        return Activations(self.tracer)

    def _pipeline_buffers(self, tokens: int) -> int:
        """What arrives at a stage and what goes back, in fp32.

        The first stage has a share of the layers, but as many micro-batches under way as there are stages. So its
        activations are those of the whole model.
        """
        if self.degrees.stages == 1:
            return 0
        width = self.tracer.source.config.get_text_config().hidden_size
        return MICRO_BATCHES_PER_STAGE * self.degrees.stages * tokens * width * 8


def rough_line(reason: str) -> str:
    return f"The memory estimate is rough, since the model cannot be traced: {reason}"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.0f} MB"
