"""A step's time on a GPU, as the sum of its kernels' times. No kernel overlaps another, and none waits for the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from lit_llm.batch import Batch
from lit_llm.forecast.costs import Cost
from lit_llm.forecast.gpus import Gpu
from lit_llm.forecast.synthetic import synthetic_batch
from lit_llm.forecast.tracing import Tracer
from lit_llm.model.flops import training_flops

StepBatches = Sequence[Sequence[Sequence[Batch]]]  # for each step and data-parallel rank, the micro-batches


@dataclass(frozen=True)
class Speed:
    seconds_per_step: float
    mfu: float


@dataclass(frozen=True)
class Stopwatch:
    """Times a tracer's kernels at a GPU's rates. With `tf32`, fp32 matmuls run as TF32."""

    tracer: Tracer
    gpu: Gpu
    tf32: bool = False

    def training(self, steps: StepBatches, update_bytes: float, extra_forwards: int = 0) -> Speed:
        """The mean over `steps`. `update_bytes` is what clipping and the optimizer move."""
        seconds = self._seconds_per_step(steps, backward=True) + update_bytes / self.gpu.bytes_per_second
        flops = fmean(sum(self._flops(*batches) for batches in step) for step in steps)
        if extra_forwards:
            seconds += extra_forwards * self.seconds_forward(steps)
            forward = fmean(sum(self._flops(*batches, backward=False) for batches in step) for step in steps)
            flops += extra_forwards * forward
        return Speed(seconds, flops / seconds / (self.tracer.trainer_settings.ranks * self._peak_flops))

    def seconds_forward(self, steps: StepBatches) -> float:
        """The mean time of a step's forward passes alone."""
        return self._seconds_per_step(steps, backward=False)

    def _seconds_per_step(self, steps: StepBatches, backward: bool) -> float:
        """Three model calls are traced, and the others' times are interpolated by their FLOPs."""
        calls = sorted((call for step in steps for rank in step for call in self._calls(rank)), key=self._flops)
        samples = {self._flops(call): call for call in (calls[0], calls[len(calls) // 2], calls[-1])}
        traces = [self.tracer.trace(call, backward=backward) for call in samples.values()]
        times = [self._seconds(trace.costs) for trace in traces]

        def of_rank(batches: Sequence[Batch]) -> float:
            flops = [self._flops(call) for call in self._calls(batches)]
            return float(np.interp(flops, list(samples), times).sum())

        # Ranks that share the same micro-batches are assumed to divide their work evenly.
        model_ranks = self.tracer.trainer_settings.ranks / len(steps[0])
        return fmean(max(map(of_rank, step)) for step in steps) / model_ranks + self._seconds(traces[0].step_costs)

    def _calls(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """What the model is called with: micro-batches, or on the plain path each of their sequences."""
        for batch in batches:
            if self.tracer.supports_trees:
                yield batch
                continue
            for start, end, _ in batch.segments:
                targets = int(((start <= batch.logit_indices) & (batch.logit_indices < end)).sum())
                yield synthetic_batch([end - start], targets)

    def _flops(self, *batches: Batch, backward: bool = True) -> float:
        tracers = self.tracer, *self.tracer.frozen
        return sum(
            training_flops(one.model, batches, backward=backward, sliced=one.active_set.sliced_shares())
            for one in tracers
        )

    def _seconds(self, costs: list[Cost]) -> float:
        return sum(cost.seconds(self.gpu, self.tf32) for cost in costs)

    @property
    def _peak_flops(self) -> float:
        if self.tracer.trainer_settings.precision != "32-true":
            return self.gpu.half * 1e12
        return (self.gpu.tf32 if self.tf32 else self.gpu.fp32) * 1e12
