"""Searches for the settings with which a run that is too large would fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from lightning.pytorch.strategies import Strategy

from lit_llm.errors import UserError
from lit_llm.forecast.memory import Footprint, gigabytes
from lit_llm.run.dry_run import Forecast
from lit_llm.strategies.backend import engine_of
from lit_llm.strategies.names import named
from lit_llm.strategies.support import obstacle
from lit_llm.tuning import LoRA, Rotation, Tuning
from lit_llm.tuning.parameter_counts import outline_of

_GPUS_IN_A_NODE = 8
_MOST_GPUS = 256
_SHORTEST_MAX_LENGTH = 128


class Remedy(NamedTuple):
    purpose: str
    flags: str
    memory: float


class _Change(NamedTuple):
    flags: tuple[str, ...]
    footprint: Footprint
    strategy: str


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

    forecast: Forecast
    room: float

    def remedies(self) -> list[Remedy]:
        now = _Change((), self.forecast.footprint, self.forecast.engine.name)
        fewer_weights = "train fewer weights at a time, with LoRA or Rotation"
        found = [
            self._smaller_micro_batches(),
            self._first_that_fits("compute activations again, and not keep them", self._checkpointed(now)),
            self._first_that_fits("shard the model over more GPUs", self._on_more_gpus(now)),
            self._first_that_fits(fewer_weights, self._retuned(now, LoRA, "quantize", "int4")),
            self._first_that_fits(fewer_weights, self._retuned(now, Rotation, "quantize_inactive", True)),
            self._shorter_rows(),
        ]
        return [remedy for remedy in found if remedy]

    def _smaller_micro_batches(self) -> Remedy | None:
        forecast = self.forecast
        tokens = forecast.footprint.most_tokens(self.room, forecast.runtime, most=forecast.largest_micro_batch)
        tokens = max(tokens, forecast.largest_example)
        memory = self._memory_if_it_fits(forecast.footprint, tokens)
        return Remedy("take smaller micro-batches", f"--data.micro_batch_tokens {tokens}", memory) if memory else None

    def _shorter_rows(self) -> Remedy | None:
        forecast = self.forecast
        if self._memory_if_it_fits(forecast.footprint, forecast.largest_example):
            return None
        sequences = -(-forecast.largest_example // forecast.footprint.tracer.longest)  # a pair has two
        length = 2 ** (forecast.footprint.tracer.longest - 1).bit_length()
        while (length := length // 2) >= _SHORTEST_MAX_LENGTH:
            footprint = replace(forecast.footprint, tracer=replace(forecast.footprint.tracer, longest=length))
            if memory := self._memory_if_it_fits(footprint, sequences * length):
                flags = f"--data.max_length {length} --data.micro_batch_tokens {length}"
                return Remedy("train on shorter rows", flags, memory)
        return None

    def _first_that_fits(self, purpose: str, changes: Iterator[_Change]) -> Remedy | None:
        forecast = self.forecast
        for flags, footprint, strategy in changes:
            settings = footprint.optimizer.name, footprint.launch.precision, footprint.tracer.kernels == "compiled"
            if obstacle(strategy, footprint.tuning, *settings):
                continue
            if memory := self._memory_if_it_fits(footprint, forecast.largest_micro_batch):
                return Remedy(purpose, " ".join(flags), memory)
            if memory := self._memory_if_it_fits(footprint, forecast.largest_example):
                flags = (*flags, f"--data.micro_batch_tokens {forecast.largest_example}")
                return Remedy(purpose, " ".join(flags), memory)
        return None

    def _memory_if_it_fits(self, footprint: Footprint, tokens: int) -> float | None:
        if sum(footprint.state().values()) > self.room:  # known without a trace
            return None
        memory = sum(footprint.parts(tokens, self.forecast.runtime).values())
        return memory if memory <= self.room else None

    def _checkpointed(self, change: _Change) -> Iterator[_Change]:
        tracer = change.footprint.tracer
        if tracer.checkpointing != 1 and self.forecast.cli.model.outline[1].model.supports_gradient_checkpointing:
            footprint = replace(change.footprint, tracer=replace(tracer, checkpointing=1))
            yield _Change((*change.flags, "--model.gradient_checkpointing true"), footprint, change.strategy)

    def _on_more_gpus(self, now: _Change) -> Iterator[_Change]:
        launch = now.footprint.launch
        if launch.device != "cuda":
            return
        shards_weights = now.footprint.division.gathers
        engine = self.forecast.engine if shards_weights else engine_of(cast(Strategy, named("fsdp")))
        ranks = 2 * launch.ranks if shards_weights else max(launch.ranks, 2)
        while ranks <= _MOST_GPUS:
            larger = replace(launch, ranks=ranks)
            tracer = replace(now.footprint.tracer, launch=larger, is_sharded=True)
            footprint = replace(now.footprint, tracer=tracer, division=engine.division(larger))
            flags = (*([] if shards_weights else ["--trainer.strategy fsdp"]), self._flags_for(ranks))
            change = _Change(flags, footprint, engine.name)
            yield change
            yield from self._checkpointed(change)
            ranks *= 2

    def _flags_for(self, ranks: int) -> str:
        if self.forecast.cli.config_init.ray.num_workers:
            return f"--ray.num_workers {ranks}"
        nodes = next(count for count in range(1, ranks + 1) if not ranks % count and ranks <= count * _GPUS_IN_A_NODE)
        devices = f"--trainer.devices {ranks // nodes}"
        return devices if nodes == self.forecast.given.num_nodes else f"{devices} --trainer.num_nodes {nodes}"

    def _retuned(self, now: _Change, kind: type[Tuning], option: str, value: str | bool) -> Iterator[_Change]:
        """A tuning of this kind, and then with the `option` that quantises it."""
        with suppress(UserError):  # bitsandbytes is missing, or the tuning does not apply to the model
            change = now
            if not isinstance(now.footprint.tuning, kind):
                change = _with_tuning(now, kind(), f"--model.tuning {kind.__name__}")
                yield change
                yield from self._checkpointed(change)
            if not change.footprint.tuning.quantizes:
                quantised = replace(cast(LoRA | Rotation, change.footprint.tuning), **{option: value})  # type: ignore[arg-type]
                change = _with_tuning(change, quantised, f"--model.tuning.{option} {str(value).lower()}")
                yield change
                yield from self._checkpointed(change)


def _with_tuning(change: _Change, tuning: Tuning, flag: str) -> _Change:
    tracer = replace(change.footprint.tracer, tuning=tuning)
    census, _ = outline_of(tracer.origin.skeleton(), tuning, seed=0)
    return _Change((*change.flags, flag), replace(change.footprint, tracer=tracer, census=census), change.strategy)
