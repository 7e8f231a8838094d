"""Searches for the settings with which a run that is too large would fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple, cast

from lit_llm.errors import UserError
from lit_llm.forecast.memory import MemoryEstimate, gigabytes
from lit_llm.run.dry_run import DryRun
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.fsdp import FSDP
from lit_llm.strategies.support import obstacle
from lit_llm.tuning import LoRA, Rotation, Tuning
from lit_llm.tuning.frozen import Frozen, FrozenSettings
from lit_llm.tuning.parameter_counts import count_parameters

_GPUS_IN_A_NODE = 8
_MOST_GPUS = 256
_SHORTEST_MAX_LENGTH = 128


class Remedy(NamedTuple):
    purpose: str
    flags: str
    memory: float


class _Change(NamedTuple):
    flags: tuple[str, ...]
    memory_estimate: MemoryEstimate
    backend: Backend


def too_large_message(needed: float, room: float, remedies: list[Remedy]) -> str:
    problem = f"the run will not fit in memory: a device needs {gigabytes(needed)} and has {gigabytes(room)}"
    if not remedies:
        return f"{problem}. None of the usual settings makes it fit, so take a smaller model or a larger device"
    lines = [f"{problem}. It fits with any one of these:"]
    for purpose in dict.fromkeys(remedy.purpose for remedy in remedies):
        lines.append(f"    To {purpose}:")
        lines += [f"      {one.flags}  ({gigabytes(one.memory)})" for one in remedies if one.purpose == purpose]
    return "\n".join(lines)


@dataclass
class Search:
    """Each remedy is put through the memory estimate. Those that leave the result as it is come first."""

    dry_run: DryRun
    room: float

    def remedies(self) -> list[Remedy]:
        now = _Change((), self.dry_run.memory_estimate, self.dry_run.backend)
        fewer_weights = "train fewer weights at a time, with LoRA or Rotation"
        frozen_models = self.dry_run.config.model.frozen_models
        found = [
            self._smaller_micro_batches(),
            self._first_that_fits("compute activations again, and not keep them", self._checkpointed(now)),
            self._first_that_fits("shard the model over more GPUs", self._on_more_gpus(now)),
            self._first_that_fits(fewer_weights, self._retuned(now, LoRA, "quantize", "int4")),
            self._first_that_fits(fewer_weights, self._retuned(now, Rotation, "quantize_inactive", True)),
            *(self._first_that_fits(f"quantise the {one.role}", _quantized(now, one)) for one in frozen_models),
            self._shorter_rows(),
        ]
        return [remedy for remedy in found if remedy]

    def _smaller_micro_batches(self) -> Remedy | None:
        dry_run = self.dry_run
        tokens = dry_run.memory_estimate.most_tokens(self.room, dry_run.runtime, most=dry_run.largest_micro_batch)
        tokens = max(tokens, dry_run.largest_example)
        memory = self._memory_if_it_fits(dry_run.memory_estimate, tokens)
        return Remedy("take smaller micro-batches", f"--data.micro_batch_tokens {tokens}", memory) if memory else None

    def _shorter_rows(self) -> Remedy | None:
        dry_run = self.dry_run
        if self._memory_if_it_fits(dry_run.memory_estimate, dry_run.largest_example):
            return None
        sequences = -(-dry_run.largest_example // dry_run.memory_estimate.tracer.longest)  # a pair has two
        length = 2 ** (dry_run.memory_estimate.tracer.longest - 1).bit_length()
        while (length := length // 2) >= _SHORTEST_MAX_LENGTH:
            memory_estimate = replace(
                dry_run.memory_estimate, tracer=replace(dry_run.memory_estimate.tracer, longest=length)
            )
            if memory := self._memory_if_it_fits(memory_estimate, sequences * length):
                flags = f"--data.max_length {length} --data.micro_batch_tokens {length}"
                return Remedy("train on shorter rows", flags, memory)
        return None

    def _first_that_fits(self, purpose: str, changes: Iterator[_Change]) -> Remedy | None:
        dry_run = self.dry_run
        for flags, memory_estimate, backend in changes:
            optimizer = memory_estimate.optimizer.name
            precision = memory_estimate.trainer_settings.precision
            if obstacle(backend, memory_estimate.tuning, optimizer, precision, dry_run.config.model.compile):
                continue
            if memory := self._memory_if_it_fits(memory_estimate, dry_run.largest_micro_batch):
                return Remedy(purpose, " ".join(flags), memory)
            if memory := self._memory_if_it_fits(memory_estimate, dry_run.largest_example):
                flags = (*flags, f"--data.micro_batch_tokens {dry_run.largest_example}")
                return Remedy(purpose, " ".join(flags), memory)
        return None

    def _memory_if_it_fits(self, memory_estimate: MemoryEstimate, tokens: int) -> float | None:
        if sum(memory_estimate.state().values()) > self.room:  # known without a trace
            return None
        memory = sum(memory_estimate.parts(tokens, self.dry_run.runtime).values())
        return memory if memory <= self.room else None

    def _checkpointed(self, change: _Change) -> Iterator[_Change]:
        tracer = change.memory_estimate.tracer
        if tracer.checkpointing != 1 and self.dry_run.config.model.active_set.model.supports_gradient_checkpointing:
            memory_estimate = replace(change.memory_estimate, tracer=replace(tracer, checkpointing=1))
            yield _Change((*change.flags, "--model.gradient_checkpointing true"), memory_estimate, change.backend)

    def _on_more_gpus(self, now: _Change) -> Iterator[_Change]:
        trainer_settings = now.memory_estimate.trainer_settings
        if trainer_settings.device != "cuda":
            return
        shards_weights = now.memory_estimate.degrees.gathers
        backend = self.dry_run.backend if shards_weights else FSDP().backend
        ranks = 2 * trainer_settings.ranks if shards_weights else max(trainer_settings.ranks, 2)
        while ranks <= _MOST_GPUS:
            larger = replace(trainer_settings, ranks=ranks)
            tracer = replace(now.memory_estimate.tracer, trainer_settings=larger, is_sharded=True)
            memory_estimate = replace(now.memory_estimate, tracer=tracer, degrees=backend.degrees(larger))
            flags = (*([] if shards_weights else ["--trainer.strategy fsdp"]), self._flags_for(ranks))
            change = _Change(flags, memory_estimate, backend)
            yield change
            yield from self._checkpointed(change)
            ranks *= 2

    def _flags_for(self, ranks: int) -> str:
        if self.dry_run.config.ray.num_workers:
            return f"--ray.num_workers {ranks}"
        nodes = next(count for count in range(1, ranks + 1) if not ranks % count and ranks <= count * _GPUS_IN_A_NODE)
        devices = f"--trainer.devices {ranks // nodes}"
        return devices if nodes == self.dry_run.given["num_nodes"] else f"{devices} --trainer.num_nodes {nodes}"

    def _retuned(self, now: _Change, kind: type[Tuning], option: str, value: str | bool) -> Iterator[_Change]:
        """A tuning of this kind, and then with the `option` that quantises it."""
        with suppress(UserError):  # bitsandbytes is missing, or the tuning does not apply to the model
            change = now
            if not isinstance(now.memory_estimate.tuning, kind):
                change = _with_tuning(now, kind(), f"--model.tuning {kind.__name__}")
                yield change
                yield from self._checkpointed(change)
            if not change.memory_estimate.tuning.quantizes:
                quantised = replace(cast(LoRA | Rotation, change.memory_estimate.tuning), **{option: value})  # type: ignore[arg-type]
                change = _with_tuning(change, quantised, f"--model.tuning.{option} {str(value).lower()}")
                yield change
                yield from self._checkpointed(change)


def _quantized(now: _Change, frozen: FrozenSettings) -> Iterator[_Change]:
    """A frozen model in fewer bits, if the module has a setting for that."""
    if not (frozen.quantize_setting and find_spec("bitsandbytes")):
        return
    tracer = now.memory_estimate.tracer
    for tuning in (Frozen("int8"), Frozen("int4")):
        models = tuple(replace(one, given_tuning=tuning) if one is frozen else one for one in tracer.frozen_models)
        memory_estimate = replace(now.memory_estimate, tracer=replace(tracer, frozen_models=models))
        yield _Change((f"--model.{frozen.quantize_setting} {tuning.quantize}",), memory_estimate, now.backend)


def _with_tuning(change: _Change, tuning: Tuning, flag: str) -> _Change:
    tracer = replace(change.memory_estimate.tracer, tuning=tuning)
    counts, _ = count_parameters(tracer.source.meta_model(), tuning, seed=0)
    return _Change((*change.flags, flag), replace(change.memory_estimate, tracer=tracer, counts=counts), change.backend)
