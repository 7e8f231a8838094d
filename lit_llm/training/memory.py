"""Sizes the micro-batches from an estimate of a run's memory. A run and its dry run do so alike."""

import math
from dataclasses import replace

import torch

from lit_llm import terminal
from lit_llm.batch import BatchSpec
from lit_llm.forecast.gpus import nominal_memory
from lit_llm.forecast.memory import MemoryEstimate, rough_line
from lit_llm.forecast.tracing import Tracer
from lit_llm.module_settings import ModuleSettings
from lit_llm.strategies.backend import Backend
from lit_llm.trainer_settings import TrainerSettings
from lit_llm.training.setup import PlacedPolicy
from lit_llm.tuning.parameter_counts import ParameterCounts

_CPU_BUDGET_OVERFLOW = 2  # on a GPU there is none, since the budget is the memory limit


def memory_estimate(
    settings: ModuleSettings,
    trainer_settings: TrainerSettings,
    backend: Backend,
    longest: int,
    counts: ParameterCounts | None = None,
) -> MemoryEstimate:
    """For sequences of up to `longest` tokens. Without `counts`, the model is counted on the meta device."""
    degrees = backend.degrees(trainer_settings)
    tracer = Tracer(
        settings.source,
        settings.tuning,
        trainer_settings,
        checkpointing=int(settings.gradient_checkpointing),
        longest=longest,
        attention=settings.attention,
        kernels=settings.fused_kernels,
        with_dropout=settings.uses_dropout,
        sums_log_probs=settings.sums_log_probs,
        is_sharded=backend.shards,
        tensor_ranks=degrees.tensor,
        frozen_models=tuple(settings.frozen_models),
        logit_loss=settings.logit_loss,
    )
    return MemoryEstimate(tracer, counts or settings.counts, settings.optimizer, degrees)


def fitting_tokens(placed: PlacedPolicy, trainer_settings: TrainerSettings) -> int:
    """The token budget that fits on every rank, also where one has less memory or slower kernels."""
    device = placed.backend.device
    estimate = memory_estimate(placed.settings, trainer_settings, placed.backend, placed.longest, placed.policy.counts)
    estimate = replace(estimate, tracer=replace(estimate.tracer, checked_forward=placed.forward))
    memory = math.inf
    if device.type == "cuda":
        terminal.note("Tracing a step to size the micro-batches; set data.micro_batch_tokens to skip this")
        memory = torch.cuda.get_device_properties(device).total_memory
    tokens = estimate.fitting_tokens(nominal_memory(memory))
    if estimate.why_rough:
        terminal.note(rough_line(estimate.why_rough))
    return int(placed.backend.reduce_all_ranks(torch.tensor(tokens, device=device), "min"))


def budget_overflow(device: str, asked_tokens: int | None) -> int:
    """A budget that the user has set is a limit."""
    return 1 if asked_tokens or device == "cuda" else _CPU_BUDGET_OVERFLOW


def batch_spec(
    placed: PlacedPolicy, trainer_settings: TrainerSettings, asked_tokens: int | None, prefix_trees: bool
) -> BatchSpec:
    backend = placed.backend
    return BatchSpec(
        prefix_trees=prefix_trees,
        keeps_all_tokens=bool(placed.settings.router_loss_weight),
        token_budget=asked_tokens or fitting_tokens(placed, trainer_settings),
        budget_overflow=budget_overflow(trainer_settings.device, asked_tokens),
        data_rank=backend.data_rank,
        data_ranks=backend.data_ranks,
        pipeline_stages=backend.pipeline_stages,
        lockstep=backend.shards,
        device=backend.device,
    )
