"""What a run would be like, worked out with no Trainer and no weights."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_llm.cli.parsing import CommandLine
from lit_llm.data.microbatch import Splitter
from lit_llm.data.plan import Plan
from lit_llm.errors import require
from lit_llm.forecast.gpus import Gpu, nominal_memory
from lit_llm.forecast.memory import MemoryEstimate
from lit_llm.forecast.speed import Speed, StepBatches, Stopwatch
from lit_llm.forecast.tracing import Untraceable
from lit_llm.run.trainer import max_epochs_for, precision_for
from lit_llm.strategies.backend import Backend, backend_of
from lit_llm.strategies.names import NAMES, named
from lit_llm.trainer_settings import TrainerSettings, total_steps

_EXAMPLES_TO_SPLIT = 5000  # beyond those, the largest micro-batch is taken to be as large as it may be
_STEPS_TO_TIME = 8
_LARGEST_EXAMPLES = 32  # by their tokens before sharing, among which to look for the largest after it


@dataclass
class DryRun:
    """With a `stand_in`, the devices are taken on the config's word.

    Attributes:
        stand_in: The memory of a GPU that is not here.
        gpu: Its rates, for a forecast of time too.
    """

    cli: CommandLine
    stand_in: float | None = None
    gpu: Gpu | None = None

    @property
    def given(self) -> Any:
        return self.cli.config_init.trainer

    @cached_property
    def trainer_settings(self) -> TrainerSettings:
        given, workers = self.given, self.cli.config_init.ray.num_workers
        on_gpu = given.accelerator in ("gpu", "cuda") or (given.accelerator == "auto" and torch.cuda.is_available())
        device = "cuda" if on_gpu or self.stand_in else "cpu"
        precision = precision_for(given, has_stand_in=bool(self.stand_in))
        clipping = given.gradient_clip_val or 0.0, given.gradient_clip_algorithm == "value"
        ranks = workers or len(self._local_devices(device)) * given.num_nodes
        return TrainerSettings(device, ranks, precision, *clipping, is_deterministic=bool(given.deterministic))

    @cached_property
    def backend(self) -> Backend:
        strategy = named(self.given.strategy)
        is_known = not isinstance(strategy, str) or strategy == "auto" or strategy.startswith("ddp")
        require(is_known, f'trainer.strategy "{strategy}" is unknown; use {", ".join(NAMES)}')
        return backend_of(SingleDeviceStrategy() if isinstance(strategy, str) else strategy)

    @cached_property
    def plan(self) -> Plan:
        limit = self.given.limit_train_batches
        return self.cli.datamodule.make_plan(1.0 if limit is None else limit)

    @property
    def steps(self) -> float:
        return total_steps(self.given.max_steps, max_epochs_for(self.given), self.plan.steps_per_epoch)

    @cached_property
    def memory_estimate(self) -> MemoryEstimate:
        return self.cli.model.memory_estimate(
            self.trainer_settings, self.backend, self.cli.datamodule.prepared.largest("longest")
        )

    @cached_property
    def memory(self) -> tuple[float, float]:
        """Of one device: all that it has, and what is free for a rank."""
        if self.stand_in:
            return self.stand_in, self.stand_in
        if self.trainer_settings.device == "cuda" and torch.cuda.is_available():
            free, total = min(map(torch.cuda.mem_get_info, self._cards or [0]))
            return total, free
        host, ranks = psutil.virtual_memory(), max(self.trainer_settings.ranks // self.given.num_nodes, 1)
        return host.total, (host.available + self.runtime) / ranks if self.runtime else host.available

    @cached_property
    def runtime(self) -> float | None:
        """On a host, what a rank takes before it has a model: as much as this process."""
        return psutil.Process().memory_info().rss if self.trainer_settings.device == "cpu" else None

    @cached_property
    def splitter(self) -> Splitter:
        data = self.cli.datamodule
        return Splitter(
            data.packer(self.cli.model, self.memory_estimate.tracer.forward.supports_trees),
            data.micro_batch_tokens or self.memory_estimate.fitting_tokens(nominal_memory(self.memory[0])),
            least_micro_batches=self.given.accumulate_grad_batches,
            ranks=self.memory_estimate.degrees.data,
            stages=self.backend.pipeline_stages,
            stretch=1 if data.micro_batch_tokens else self.memory_estimate.stretch,
        )

    @cached_property
    def largest_example(self) -> int:
        """In tokens after sharing. No micro-batch can be made smaller than its example."""
        train = self.cli.datamodule.prepared.splits["train"]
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
                return self._stopwatch.training(self._first_steps[:_STEPS_TO_TIME], self.memory_estimate.update_bytes())
        return None

    @cached_property
    def hours(self) -> float:
        """Of training, and of a reference pass over each example once."""
        assert self.speed is not None
        seconds = self.steps * self.speed.seconds_per_step
        if self.cli.model.needs_reference_pass:
            forward = self._stopwatch.seconds_forward(self._first_steps[:_STEPS_TO_TIME])
            seconds += min(self.steps, self.plan.steps_per_epoch) * forward
        return seconds / 3600

    @property
    def _stopwatch(self) -> Stopwatch:
        assert self.gpu is not None
        return Stopwatch(self.memory_estimate.tracer, self.gpu, self.cli.model.tf32)

    @cached_property
    def _first_steps(self) -> StepBatches:
        """All steps of a short run."""
        train = self.cli.datamodule.prepared.splits["train"]
        count = max(min(self.steps, _EXAMPLES_TO_SPLIT // len(self.plan.step(0))), 1)
        splits = (self.splitter.split([train[i] for i in self.plan.step(number)]) for number in range(int(count)))
        return [[list(map(self.splitter.packer.pack, rank)) for rank in split] for split in splits]

    @cached_property
    def _fullest_step(self) -> int:
        """Of the first epoch, in tokens before sharing."""
        lengths = self.cli.datamodule.prepared.splits["train"].lengths
        count = int(min(self.steps, self.plan.steps_per_epoch))
        return max((int(lengths[self.plan.step(number)].sum()) for number in range(count)), default=0)

    @cached_property
    def disk_needed(self) -> float:
        """The kept checkpoints, one more while it is written, the best, and the export."""
        options, counts = self.cli.config_init, self.memory_estimate.counts
        every, saves = options.checkpoint.every_n_steps, self.given.enable_checkpointing is not False
        count = min(options.checkpoint.keep + 1, self.steps // every + 1) if every else 1
        count += bool(options.checkpoint.best and options.validation.every_n_steps)
        return saves * count * self.memory_estimate.checkpoint_bytes() + options.export.model * 4 * counts.total

    def disk_free(self, folder: Path) -> float:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        require(existing.is_dir() and os.access(existing, os.W_OK), f"the run folder cannot be made in {existing}")
        return shutil.disk_usage(existing).free

    def require_devices(self) -> None:
        if self.stand_in or self.cli.config_init.ray.address:
            return
        wanted, present = self.trainer_settings.ranks // self.given.num_nodes, torch.cuda.device_count()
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
                self.trainer_settings.precision != "16-mixed",
                "a CPU cannot train in 16-mixed; use bf16-mixed or 32-true",
            )

    @property
    def _cards(self) -> list[int]:
        """Those that the run would use, as far as they are here."""
        return [index for index in self._local_devices("cuda") if index < torch.cuda.device_count()]

    def _local_devices(self, device: str) -> Sequence[int]:
        devices = self.given.devices
        if devices in ("auto", -1, "-1"):
            return range(max(torch.cuda.device_count(), 1) if device == "cuda" else 1)
        if isinstance(devices, str) and "," in devices:
            devices = devices.strip(",").split(",")
        numbers = [str(one).strip() for one in (devices if isinstance(devices, list) else [devices])]
        require(all(one.isdecimal() for one in numbers), f"trainer.devices cannot be {self.given.devices}")
        return list(map(int, numbers)) if isinstance(devices, list) else range(int(devices))
