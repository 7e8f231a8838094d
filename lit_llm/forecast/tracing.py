"""Runs a micro-batch through the real forward and backward passes of a model whose weights are fake."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.compat.torch_ops import FakeTensorMode
from lit_llm.errors import UserError, first_line
from lit_llm.forecast.costs import Cost
from lit_llm.forecast.cuda_autocast import CudaAutocast
from lit_llm.forecast.meter import Meter
from lit_llm.forecast.synthetic import synthetic_batch
from lit_llm.model.attention import Unsupported
from lit_llm.model.forward import Forward
from lit_llm.model.kernels.fusing import Fusing, Kernels
from lit_llm.model.layers import checkpoint_layers, excerpt
from lit_llm.model.loading import ModelSource
from lit_llm.model.logits import ChunkLoss, summed_over_chunks
from lit_llm.model.scoring import CHUNK_LOGITS, LogitMap
from lit_llm.model.self_check import Attention, expected_forward, on_plain_path
from lit_llm.model.towers import put_back, set_aside
from lit_llm.model.working_weights import working_weights
from lit_llm.trainer_settings import DTYPES, TrainerSettings
from lit_llm.tuning import Rotation, Tuning
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.base import tuned
from lit_llm.tuning.frozen import FrozenSettings
from lit_llm.tuning.quantized import ParameterSlots

_CPU = torch.device("cpu")
_TRACED_AS: dict[Fusing, Fusing] = {"liger": "liger-traced", "compiled": "compiled-traced"}


class Untraceable(Exception):
    """The model's code needs its tensors' values, which fake tensors do not have."""


@dataclass(frozen=True)
class Trace:
    """One micro-batch. Sizes are in bytes, and leave out the weights and gradients that it started with.

    Attributes:
        costs: The kernels of the forward and backward passes.
        step_costs: The kernels that run once a step: the casts of the working weights.
        activations: What the layers have saved when the forward pass reaches the head.
        peak: The most that is allocated at once, beside the working weights.
    """

    costs: list[Cost]
    step_costs: list[Cost]
    working_weights: int
    activations: int
    peak: int


@dataclass(frozen=True, eq=False)
class Tracer:
    """All that decides which kernels a micro-batch launches. It needs the model's config, and none of its weights.

    Fake CUDA tensors cannot go backward, so the tensors claim to be on the CPU whatever `trainer_settings` says.

    Attributes:
        checkpointing: N for every Nth layer, or 0 for none.
        longest: The length of the longest sequence.
        sums_log_probs: Whether the objective needs only the sum of its targets' log-probs.
        is_sharded: Whether a strategy shards the weights, and all-gathers them in the dtype that they compute in.
        checked_forward: What the self-check has found, once it has run.
        frozen_models: The second models that compute each micro-batch too.
        logit_loss: The objective's loss, if that takes all the models' logits.
    """

    source: ModelSource
    tuning: Tuning
    trainer_settings: TrainerSettings
    checkpointing: int = 0
    longest: int = 1024
    attention: Attention = "auto"
    kernels: Kernels = "auto"
    with_dropout: bool = True
    sums_log_probs: bool = True
    is_sharded: bool = False
    tensor_ranks: int = 1
    checked_forward: Forward | None = None
    frozen_models: tuple[FrozenSettings, ...] = ()
    logit_loss: ChunkLoss | None = None
    _fake_mode: FakeTensorMode = field(default_factory=partial(FakeTensorMode, allow_non_fake_inputs=True))

    @cached_property
    def frozen(self) -> list["Tracer"]:
        """One for each frozen model. Their fake tensors mix with this one's."""
        kernels = "auto" if self.kernels == "compiled" else self.kernels
        inferring = replace(self, checkpointing=0, with_dropout=False, kernels=kernels, checked_forward=None)
        alone = replace(inferring, frozen_models=(), logit_loss=None)
        return [replace(alone, source=one.source, tuning=one.tuning) for one in self.frozen_models]

    @property
    def supports_trees(self) -> bool:
        """Whether all the models do."""
        return all(tracer.forward.supports_trees for tracer in (self, *self.frozen))

    @property
    def model(self) -> PreTrainedModel:
        return self.active_set.model

    @cached_property
    def active_set(self) -> ActiveSet:
        """With the weights that train at the first step. A rotation's embeddings and head train too: the worst case."""
        meta_model = self.source.meta_model(self._dtype(trains=not self.tuning.freezes_base))
        with torch.random.fork_rng([]):
            model, towers = tuned(meta_model, self.tuning, [], self.source.as_in_0_1)
        put_back(model)  # some models call a tower even on text
        slots = ParameterSlots(model)
        for weight in list(model.parameters()):
            dtype = self._dtype(trains=True) if weight.requires_grad else weight.dtype
            with self._fake_mode:
                slots.swap(weight, nn.Parameter(torch.empty(weight.shape, dtype=dtype), weight.requires_grad))
        set_aside(model, towers)
        tuning = replace(self.tuning, masters_folder=None) if isinstance(self.tuning, Rotation) else self.tuning
        active = tuning.active_set(model, seed=0)
        active.activate_worst_case()
        active.place(_CPU, settle=lambda weight, device: None)
        # No method of the tracer, which every copy of the model would then copy too.
        contexts = partial(_checkpoint_contexts, self.trainer_settings.device)
        checkpoint_layers(model, self.checkpointing, self.source.name, context_fn=contexts)
        model.train()
        return active

    @cached_property
    def forward(self) -> Forward:
        """The forward pass that the run is expected to take, with the lines that it would print."""
        if self.checked_forward:
            return self.checked_forward
        forward = expected_forward(
            self.model,
            self.longest,
            device_type=self.trainer_settings.device,
            dtype=self.computing_dtype,
            attention=self.attention,
            kernels=self.kernels,
            with_dropout=self.with_dropout,
            deterministic=self.trainer_settings.is_deterministic,
        )
        config = self.model.config.get_text_config()
        cap = getattr(config, "final_logit_softcapping", None)
        forward = replace(forward, logit_map=LogitMap(config.vocab_size, cap=cap))
        try:
            self._run(excerpt(self.model), forward, synthetic_batch([2]), self._log_prob, backward=False)
        except Unsupported as error:
            return on_plain_path(replace(forward, kernel=None, fallbacks=()), str(error))
        except Untraceable:
            pass  # `trace` raises the error again
        return forward

    def trace(self, batch: Batch, *, is_first: bool = False, backward: bool = True) -> Trace:
        """With `is_first`, there are no gradients yet to add to, and `peak` includes the new gradients."""
        frozen = [one._on_fake_tensors(one.model, one.forward) for one in self.frozen]
        return self._run(self.model, self.forward, batch, partial(self._loss, frozen), is_first, backward)

    def most_working_weights(self) -> int:
        """An upper bound on the working weights' bytes, found without a trace."""
        masters = (weight for weight in self.model.parameters() if weight.dtype == torch.float32)
        return sum(2 * master.numel() for master in masters) if self._has_working_weights else 0

    def _log_prob(self, forward: Forward, batch: Batch) -> Tensor:
        return forward.score(batch, self.sums_log_probs).log_probs.sum()

    def _loss(self, frozen: list[Forward], forward: Forward, batch: Batch) -> Tensor:
        """Makes the calls that the objective's `measure` makes."""
        frozen_logits = []
        for other in frozen:
            with torch.no_grad(), other.patched():
                if self.logit_loss:
                    frozen_logits.append(other.logits(batch))
                else:
                    other.score(batch)
        if self.logit_loss is None:
            return self._log_prob(forward, batch)
        return summed_over_chunks(self.logit_loss, batch.targets, forward.logits(batch), *frozen_logits)["loss"]

    def _run(
        self,
        model: PreTrainedModel,
        forward: Forward,
        batch: Batch,
        loss_of: Callable[[Forward, Batch], Tensor],
        is_first: bool = False,
        backward: bool = True,
    ) -> Trace:
        forward = self._on_fake_tensors(model, forward)
        outside_model = self.active_set.outside_model or nn.Module()
        for weight in (*model.parameters(), *outside_model.parameters()):
            weight.grad = torch.empty_like(weight) if weight.requires_grad and not is_first else None
        meter = Meter(self._fake_mode, model.config.get_text_config().hidden_size, self.tensor_ranks)
        at_head = []

        with ExitStack() as stack:
            stack.enter_context(forward.patched())
            stack.enter_context(_as_untraceable())
            stack.enter_context(torch.random.fork_rng([]))
            stack.enter_context(torch.set_grad_enabled(backward))
            stack.enter_context(meter)
            stack.enter_context(_autocast_rules(self.trainer_settings.device))
            if self._has_working_weights:
                stack.enter_context(working_weights(model, with_frozen_linears=not self.checkpointing))
            stack.enter_context(self.active_set.training_step())
            casts = len(meter.costs)
            working = meter.live
            head = model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda *_: at_head.append(meter.live)))
            with torch.autocast("cpu", self.computing_dtype, enabled=self.trainer_settings.precision.endswith("mixed")):
                loss = loss_of(forward, batch)
            if backward:
                loss.backward()
        activations = max(at_head) - working
        return Trace(meter.costs[casts:], meter.costs[:casts], working, activations, peak=meter.peak - working)

    def _on_fake_tensors(self, model: PreTrainedModel, forward: Forward) -> Forward:
        """The same calls as `forward` makes on the run's device."""
        on_cpu = self.trainer_settings.device == "cpu"
        chunk = CHUNK_LOGITS.get(self.trainer_settings.device, CHUNK_LOGITS["cpu"])
        return Forward(
            model,
            with_dropout=self.with_dropout,
            scans="traced" if forward.scans == "fused" else forward.scans,
            kernel="blocks" if forward.kernel == "sdpa" and not on_cpu else forward.kernel,
            logit_map=forward.logit_map and replace(forward.logit_map, chunk_logits=chunk),
            fusing=forward.fusing and _TRACED_AS.get(forward.fusing, forward.fusing),
        )

    @property
    def _has_working_weights(self) -> bool:
        return self.trainer_settings.precision == "bf16-mixed" and not self.is_sharded

    @property
    def computing_dtype(self) -> torch.dtype:
        return getattr(torch, DTYPES[self.trainer_settings.precision].computing)

    def _dtype(self, trains: bool) -> torch.dtype:
        if self.is_sharded:
            return self.computing_dtype
        dtypes = DTYPES[self.trainer_settings.precision]
        return getattr(torch, dtypes.weights if trains else dtypes.frozen)


def _autocast_rules(device: str) -> AbstractContextManager:
    return CudaAutocast() if device == "cuda" else nullcontext()


def _checkpoint_contexts(device: str) -> tuple[AbstractContextManager, AbstractContextManager]:
    """For the forward pass and for the recomputation. The backward pass suspends the autocast rules."""
    return nullcontext(), _autocast_rules(device)


@contextmanager
def _as_untraceable() -> Iterator[None]:
    try:
        yield
    except (Unsupported, UserError):
        raise
    except Exception as error:
        raise Untraceable(first_line(error)) from error
