"""What a run would be like, worked out with no weights."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_llm.batch import BatchSpec
from lit_llm.checkpoint import resume
from lit_llm.checkpoint.differences import RunDescription
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.data.microbatch import Splitter
from lit_llm.data.plan import Plan
from lit_llm.errors import require
from lit_llm.forecast.gpus import Gpu, nominal_memory
from lit_llm.forecast.memory import MemoryEstimate
from lit_llm.forecast.speed import Speed, StepBatches, Stopwatch
from lit_llm.forecast.tracing import Untraceable
from lit_llm.run.config import RunConfig
from lit_llm.run.trainer import TrainerArguments
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.ddp import DDP
from lit_llm.strategies.names import NAMES, backend_of, named
from lit_llm.trainer_settings import LoopSettings, TrainerSettings
from lit_llm.training import memory, preflight

_EXAMPLES_TO_SPLIT = 5000  # beyond those, the largest micro-batch is taken to be as large as it may be
_STEPS_TO_TIME = 8
_LARGEST_EXAMPLES = 32  # by their tokens before sharing, among which to look for the largest after it


@dataclass
class DryRun:
    """With `planned_memory`, the devices are taken on the config's word.

    Attributes:
        planned_memory: The memory of a GPU that is not here.
        gpu: That GPU's rates, for a forecast of time too.
    """

    config: RunConfig
    planned_memory: float | None = None
    gpu: Gpu | None = None

    @property
    def given(self) -> TrainerArguments:
        return self.config.trainer

    @cached_property
    def trainer_settings(self) -> TrainerSettings:
        given = self.given
        device = "cuda" if self.planned_memory else _device_type(given.accelerator)
        return TrainerSettings(
            device=device,
            ranks=self.config.ray.num_workers or len(self._local_devices(device)) * given["num_nodes"],
            precision=given.precision(is_planned_for_gpu=bool(self.planned_memory)),
            clip=given["gradient_clip_val"] or 0.0,
            clips_by_value=given["gradient_clip_algorithm"] == "value",
            is_deterministic=bool(given["deterministic"]),
        )

    @cached_property
    def backend(self) -> Backend:
        strategy = named(self.given["strategy"])
        if not isinstance(strategy, str):
            return backend_of(strategy)
        is_known = strategy == "auto" or strategy.startswith("ddp")
        require(is_known, f'trainer.strategy "{strategy}" is unknown; use {", ".join(NAMES)}')
        return backend_of(DDP() if self.trainer_settings.ranks > 1 else SingleDeviceStrategy())

    @cached_property
    def _trainer(self) -> L.Trainer:
        """One that never runs, for what Lightning makes of the arguments. Its devices are not the run's."""
        return self._build(accelerator="cpu", devices=1, num_nodes=1, strategy="auto", precision="32-true")

    def _build(self, **placement: object) -> L.Trainer:
        arguments = self.config.fit_arguments(resuming=False) | placement
        # These two would set torch's global flags.
        return self.given.build(self.config.validation.stopping(), [], deterministic=None, benchmark=None, **arguments)

    @cached_property
    def loop(self) -> LoopSettings:
        return replace(LoopSettings.of(self._trainer), precision=self.trainer_settings.precision)

    @cached_property
    def plan(self) -> Plan:
        return self.config.data.make_plan(self._trainer)

    @property
    def steps(self) -> float:
        return self.loop.total_steps(self.plan.steps_per_epoch)

    def check_start(self, path: Path | None, objective_settings: dict[str, object]) -> resume.Resumption | None:
        """Refuse a run whose steps cannot be taken, from fresh weights or from the checkpoint at `path`."""
        config = self.config
        limit = "max_steps" if self.loop.max_steps == 0 else "max_epochs"
        require(self.steps or path, f"trainer.{limit} is 0, so the run would take no step, and export the base model")
        preflight.check_length(self.loop, self.plan.steps_per_epoch)
        if path is None:
            return None
        data = config.data.state(self.plan)
        now = RunDescription(config.model, objective_settings, data, self.loop)
        return resume.decide(Checkpoint.read(path), now)

    @cached_property
    def memory_estimate(self) -> MemoryEstimate:
        longest = self.config.data.prepared.largest("longest")
        return memory.memory_estimate(self.config.model, self.trainer_settings, self.backend, longest)

    @cached_property
    def memory(self) -> tuple[float, float]:
        """Of one device: all that it has, and what is free for a rank."""
        if self.planned_memory:
            return self.planned_memory, self.planned_memory
        if self.trainer_settings.device == "cuda" and torch.cuda.is_available():
            free, total = min(map(torch.cuda.mem_get_info, self._gpus or [0]))
            return total, free
        ram = psutil.virtual_memory()
        ranks = max(self.trainer_settings.ranks // self.given["num_nodes"], 1)
        return ram.total, (ram.available + self.runtime) / ranks if self.runtime else ram.available

    @cached_property
    def runtime(self) -> float | None:
        """On a CPU, what a rank takes before it has a model: as much as this process."""
        return psutil.Process().memory_info().rss if self.trainer_settings.device == "cpu" else None

    @cached_property
    def splitter(self) -> Splitter:
        estimate = self.memory_estimate
        asked_tokens = self.config.data.micro_batch_tokens
        spec = BatchSpec(
            prefix_trees=estimate.tracer.supports_trees,
            keeps_all_tokens=bool(self.config.model.router_loss_weight),
            token_budget=asked_tokens or estimate.fitting_tokens(nominal_memory(self.memory[0])),
            budget_overflow=memory.budget_overflow(self.trainer_settings.device, asked_tokens),
            data_rank=0,
            data_ranks=estimate.degrees.data,
            pipeline_stages=estimate.degrees.stages,
            lockstep=self.backend.shards,
            device=torch.device("cpu"),
        )
        return self.config.data.splitter(spec, least_micro_batches=self.given["accumulate_grad_batches"])

    @cached_property
    def largest_example(self) -> int:
        """In tokens after sharing. No micro-batch can be made smaller than its example."""
        train = self.config.data.prepared.splits["train"]
        largest = (train[int(index)] for index in np.argsort(train.lengths)[-_LARGEST_EXAMPLES:])
        return max(len(self.splitter.packer.pack([example]).input_ids) for example in largest)

    @cached_property
    def largest_micro_batch(self) -> int:
        sizes = [len(batch.input_ids) for step in self._first_steps for rank in step for batch in rank]
        if len(self._first_steps) == self.steps:
            return max(sizes)
        fullest = self._fullest_step
        share = fullest // self.splitter.ranks + self.largest_example
        return max(*sizes, min(self.splitter.micro_batch_tokens, fullest, share), self.largest_example)

    @cached_property
    def parts(self) -> dict[str, float]:
        accumulates = any(len(rank) > 1 for step in self._first_steps for rank in step)
        if len(self._first_steps) < self.steps:
            accumulates = accumulates or self._fullest_step > self.splitter.micro_batch_tokens
        return self.memory_estimate.parts(self.largest_micro_batch, self.runtime, accumulates)

    @cached_property
    def speed(self) -> Speed | None:
        """None if the model cannot be traced."""
        if not self.memory_estimate.why_rough:
            with suppress(Untraceable):
                steps = self._first_steps[:_STEPS_TO_TIME]
                update_bytes = self.memory_estimate.update_bytes()
                return self._stopwatch.training(steps, update_bytes, self.config.model.extra_forwards)
        return None

    @cached_property
    def hours(self) -> float:
        """Of training, and of a reference pass over each example once."""
        assert self.speed is not None
        seconds = self.steps * self.speed.seconds_per_step
        if self.config.model.has_reference:
            forward = self._stopwatch.seconds_forward(self._first_steps[:_STEPS_TO_TIME])
            seconds += min(self.steps, self.plan.steps_per_epoch) * forward * (1 + self.config.model.extra_forwards)
        return seconds / 3600

    @property
    def _stopwatch(self) -> Stopwatch:
        assert self.gpu is not None
        return Stopwatch(self.memory_estimate.tracer, self.gpu, self.config.model.tf32)

    @cached_property
    def _first_steps(self) -> StepBatches:
        """All steps of a short run."""
        train = self.config.data.prepared.splits["train"]
        count = max(min(self.steps, _EXAMPLES_TO_SPLIT // len(self.plan.step(0))), 1)
        splits = (self.splitter.split([train[i] for i in self.plan.step(number)]) for number in range(int(count)))
        return [[list(map(self.splitter.packer.pack, rank)) for rank in split] for split in splits]

    @cached_property
    def _fullest_step(self) -> int:
        """Of the first epoch, in tokens before sharing."""
        lengths = self.config.data.prepared.splits["train"].lengths
        count = int(min(self.steps, self.plan.steps_per_epoch))
        steps = self.plan.epoch(0)[:count]
        return int(np.add.reduceat(lengths[steps.examples], steps.bounds[:-1]).max()) if count else 0

    @cached_property
    def disk_needed(self) -> float:
        """The kept checkpoints, one more while it is written, the best, and the export."""
        options = self.config
        every = options.checkpoint.every_n_steps
        count = min(options.checkpoint.keep + 1, self.steps // every + 1) if every else 1
        if options.checkpoint.best and options.validation.every_n_steps:
            count += 1
        checkpoints = count * self.memory_estimate.checkpoint_bytes() if self.given.saves_checkpoints else 0
        counts = self.memory_estimate.counts
        export = 4 * (counts.total + counts.towers) if options.export.model else 0
        return checkpoints + export

    def disk_free(self, folder: Path) -> float:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        require(existing.is_dir() and os.access(existing, os.W_OK), f"the run folder cannot be made in {existing}")
        return shutil.disk_usage(existing).free

    def require_devices(self) -> None:
        if self.planned_memory or self.config.ray.address:
            return
        wanted = self.trainer_settings.ranks // self.given["num_nodes"]
        present = torch.cuda.device_count()
        if self.trainer_settings.device == "cuda":
            advice = "to plan for GPUs that are not here, run `lit-llm check --gpu H100`"
            require(wanted <= present, f"the run needs {wanted} CUDA devices, and this machine has {present}; {advice}")
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            require(
                has_bf16 or "bf16" not in self.trainer_settings.precision,
                "this GPU has no bf16; use precision 16-mixed",
            )
        else:
            require(
                self.trainer_settings.device != "cpu" or self.trainer_settings.precision != "16-mixed",
                "a CPU cannot train in 16-mixed; use bf16-mixed or 32-true",
            )
        if self.backend and not self.config.ray.num_workers:  # an unknown strategy gets our message, not Lightning's
            self._build()  # for Lightning's own refusals

    @property
    def _gpus(self) -> list[int]:
        """The GPUs that the run would use, as far as they are here."""
        return [index for index in self._local_devices("cuda") if index < torch.cuda.device_count()]

    def _local_devices(self, device: str) -> Sequence[int]:
        devices = self.given["devices"]
        if devices in ("auto", -1, "-1"):
            return range(max(torch.cuda.device_count(), 1) if device == "cuda" else 1)
        if isinstance(devices, str) and "," in devices:
            devices = devices.strip(",").split(",")
        numbers = [str(one).strip() for one in (devices if isinstance(devices, list) else [devices])]
        require(all(one.isdecimal() for one in numbers), f"trainer.devices cannot be {self.given['devices']}")
        return list(map(int, numbers)) if isinstance(devices, list) else range(int(devices))


def _device_type(accelerator: object) -> str:
    if accelerator == "mps" or (accelerator == "gpu" and torch.backends.mps.is_available()):
        return "mps"
    return "cuda" if accelerator in ("gpu", "cuda") else "cpu"
