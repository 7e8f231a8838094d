"""What a run would be like, worked out with no Trainer and no weights."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_llm.cli.parsing import CommandLine
from lit_llm.cli.trainers import max_epochs_for, precision_for
from lit_llm.data.packing import Packer
from lit_llm.data.plan import Plan
from lit_llm.data.splitting import Splitter
from lit_llm.errors import require
from lit_llm.footprint import Footprint, gigabytes
from lit_llm.launch import Launch, total_steps
from lit_llm.strategies.engine import Engine, engine_of
from lit_llm.strategies.names import NAMES, named

_EXAMPLES_TO_SPLIT = 5000  # beyond those, the largest pass is taken to be as large as it may be


@dataclass
class Forecast:
    """`stand_in` is the memory of a card that is not here. The devices are then taken on the config's word."""

    cli: CommandLine
    stand_in: float | None = None

    @property
    def given(self) -> Any:
        return self.cli.config_init.trainer

    @cached_property
    def launch(self) -> Launch:
        given, workers = self.given, self.cli.config_init.ray.num_workers
        on_gpu = given.accelerator in ("gpu", "cuda") or (given.accelerator == "auto" and torch.cuda.is_available())
        device = "cuda" if on_gpu or self.stand_in else "cpu"
        precision = "bf16-mixed" if self.stand_in and given.precision is None else precision_for(given)
        clipping = given.gradient_clip_val or 0.0, given.gradient_clip_algorithm == "value"
        return Launch(device, workers or len(self._local_devices(device)) * given.num_nodes, precision, *clipping)

    @cached_property
    def engine(self) -> Engine:
        strategy = named(self.given.strategy)
        is_known = not isinstance(strategy, str) or strategy == "auto" or strategy.startswith("ddp")
        require(is_known, f'trainer.strategy "{strategy}" is unknown; use {", ".join(NAMES)}')
        return engine_of(SingleDeviceStrategy() if isinstance(strategy, str) else strategy)

    @cached_property
    def plan(self) -> Plan:
        limit = self.given.limit_train_batches
        return self.cli.datamodule.make_plan(1.0 if limit is None else limit)

    @property
    def steps(self) -> float:
        return total_steps(self.given.max_steps, max_epochs_for(self.given), self.plan.steps_per_epoch)

    @cached_property
    def footprint(self) -> Footprint:
        return self.cli.model.footprint(self.launch, self.engine)

    @cached_property
    def memory(self) -> tuple[float, float]:
        """Of one device: all that it has, and what is free for a rank."""
        if self.stand_in:
            return self.stand_in, self.stand_in
        if self.launch.device == "cuda" and torch.cuda.is_available():
            free, total = min(map(torch.cuda.mem_get_info, self._cards or [0]))
            return total, free
        host, ranks = psutil.virtual_memory(), max(self.launch.ranks // self.given.num_nodes, 1)
        return host.total, (host.available + self.runtime) / ranks if self.runtime else host.available

    @cached_property
    def runtime(self) -> float | None:
        """On a host, what a rank takes before it has a model: as much as this process."""
        return psutil.Process().memory_info().rss if self.launch.device == "cpu" else None

    @cached_property
    def largest_pass(self) -> int:
        data, train = self.cli.datamodule, self.cli.datamodule.prepared.splits["train"]
        budget = data.micro_batch_tokens or self.footprint.fitting_tokens(self.memory[0])
        packer, ranks = Packer(share=data.share_prefixes), self.footprint.division.data
        stages, stretch = self.engine.pipeline_stages, 1 if data.micro_batch_tokens else self.footprint.stretch
        splitter = Splitter(packer, budget, self.given.accumulate_grad_batches, ranks, stages=stages, stretch=stretch)
        steps = [self.plan.step(number) for number in range(int(min(self.steps, self.plan.steps_per_epoch)))]
        bound = 0
        if sum(map(len, steps)) * self.steps <= _EXAMPLES_TO_SPLIT * len(steps):
            steps = [self.plan.step(number) for number in range(int(self.steps))]
        else:
            longest = len(packer.pack([train[int(train.lengths.argmax())]]).input_ids)
            fullest = max(int(train.lengths[step].sum()) for step in steps)
            bound = max(min(budget, fullest, fullest // ranks + longest), longest)
            steps = steps[:8] if stretch > 1 else []  # enough to see whether passes stretch
        passes = (run for step in steps for rank in splitter.split([train[i] for i in step]) for run in rank)
        return max([bound, *(len(packer.pack(run).input_ids) for run in passes)])

    @cached_property
    def parts(self) -> dict[str, float]:
        return self.footprint.parts(self.largest_pass, self.runtime)

    @cached_property
    def disk_needed(self) -> float:
        """The kept checkpoints, one more while it is written, the best, and the export."""
        options, census = self.cli.config_init, self.footprint.census
        every, saves = options.checkpoint.every_n_steps, self.given.enable_checkpointing is not False
        count = min(options.checkpoint.keep + 1, self.steps // every + 1) if every else 1
        count += bool(options.checkpoint.best and options.validation.every_n_steps)
        return saves * count * self.footprint.checkpoint_bytes() + options.export.model * 4 * census.total

    def disk_free(self, folder: Path) -> float:
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        require(existing.is_dir() and os.access(existing, os.W_OK), f"the run folder cannot be made in {existing}")
        return shutil.disk_usage(existing).free

    def require_devices(self) -> None:
        if self.stand_in or self.cli.config_init.ray.address:
            return
        wanted, present = self.launch.ranks // self.given.num_nodes, torch.cuda.device_count()
        if self.launch.device == "cuda":
            advice = "to plan for cards that are not here, pass --device-memory 80GB"
            require(wanted <= present, f"the run needs {wanted} CUDA devices, and this machine has {present}; {advice}")
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            require(has_bf16 or "bf16" not in self.launch.precision, "this GPU has no bf16; use precision 16-mixed")
        else:
            require(self.launch.precision != "16-mixed", "a CPU cannot train in 16-mixed; use bf16-mixed or 32-true")

    def require_room(self) -> None:
        needed, (_, free) = sum(self.parts.values()), self.memory
        advice = "; or ".join(self.footprint.advice(self.largest_pass, self.runtime))
        problem = f"the run will not fit in memory: a device needs {gigabytes(needed)} and has {gigabytes(free)}"
        require(
            needed <= free or (self.cli.config_init.ray.address and not self.stand_in), f"{problem}. Either {advice}"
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
