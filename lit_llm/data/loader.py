"""Serves steps to Lightning. One item is one rank's whole optimizer step, so every interval counts steps."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lit_llm.batch import Step
from lit_llm.data.dataset import Split
from lit_llm.data.microbatch import Splitter
from lit_llm.data.plan import Epoch, Plan, cuts_by_tokens
from lit_llm.errors import require
from lit_llm.seeds import permutation

# Evaluation has no steps of its own. A few micro-batches at a time leave the splitter room to share and to balance.
_MICRO_BATCHES_PER_EVALUATION_STEP = 4
_ALIGNMENT_BYTES = 64  # as torch aligns a tensor of its own


@dataclass(frozen=True)
class LoaderOptions:
    """How batches reach the device.

    Attributes:
        workers: Processes that pack batches ahead of training. With 0, the training process does. By default 1
            on CUDA, and 0 where training itself needs the cores.
        pin_memory: Keep batches in pinned memory. By default, on CUDA.
        prefetch: Steps that each worker keeps ready; 2 by default.
    """

    workers: int | None = None
    pin_memory: bool | None = None
    prefetch: int | None = None

    def __post_init__(self) -> None:
        require((self.workers or 0) >= 0, f"loader.workers cannot be negative, and is {self.workers}")
        require(self.prefetch is None or self.prefetch > 0, "loader.prefetch must be at least 1")
        require(self.prefetch is None or self.workers, "loader.prefetch needs loader.workers of 1 or more")


@dataclass(frozen=True)
class Steps(Dataset[Step]):
    """Packs the examples with given indices into one rank's step."""

    split: Split
    splitter: Splitter
    rank: int
    one_source: bool = False

    def __getitem__(self, indices: np.ndarray) -> Step:
        source = self.split.locate(indices[0])[0].name if self.one_source else None
        return self.splitter.flat_step(
            self.split.flat(indices), lambda place: self.split[indices[place]], self.rank, source
        )


@dataclass(frozen=True)
class FlatStep:
    """A step whose tensors lie in one buffer, on its way from a worker.

    A worker sends a file descriptor for each tensor that has data, and a process may often hold only 1,024.
    """

    shapes: Step  # with its tensors on the meta device
    buffer: Tensor  # [bytes]

    @classmethod
    def of(cls, step: Step) -> Self:
        shapes = step.map(lambda tensor: tensor.to("meta"))
        buffer = torch.empty(sum(map(_aligned_bytes, step.tensors())), dtype=torch.uint8)
        flat = cls(shapes, buffer)
        for view, tensor in zip(flat.step().tensors(), step.tensors(), strict=True):
            view.copy_(tensor)
        return flat

    def pin_memory(self) -> Self:
        return replace(self, buffer=self.buffer.pin_memory())

    def step(self) -> Step:
        """The step, with views of the buffer for its tensors. They are pinned if the buffer is."""
        pieces = iter(self.buffer.split([_aligned_bytes(tensor) for tensor in self.shapes.tensors()]))
        return self.shapes.map(lambda like: next(pieces)[: like.nbytes].view(like.dtype).view(like.shape))


def _aligned_bytes(tensor: Tensor) -> int:
    return math.ceil(tensor.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


@dataclass(frozen=True)
class StepLoader:
    """Not a `DataLoader` itself, or Lightning would split its steps over the ranks a second time."""

    steps: Steps
    remaining: Callable[[], Sequence[np.ndarray]]
    length: int
    options: LoaderOptions
    device: torch.device

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Step]:
        on_cuda = self.device.type == "cuda"
        workers = self.options.workers
        pin = self.options.pin_memory
        flat_steps = DataLoader(
            self.steps,
            sampler=self.remaining(),
            batch_size=None,
            collate_fn=FlatStep.of,  # type: ignore[arg-type]  # without a batch size it gets one item, not a list
            num_workers=int(on_cuda and _can_fork()) if workers is None else workers,
            prefetch_factor=self.options.prefetch,
            pin_memory=on_cuda if pin is None else pin,
            worker_init_fn=_outlast_signals,
            generator=torch.Generator(),  # or each epoch would draw from the global one
        )
        with _holding_back_sigterm():
            started = iter(flat_steps)
        for flat in started:
            yield flat.step()

    # The step number is all that resuming needs. These two tell Lightning that the loader can resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _can_fork() -> bool:
    """A worker that is started in any other way would run the user's script again."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon


@contextmanager
def _holding_back_sigterm() -> Iterator[None]:
    """A worker inherits this mask, and so outlasts a signal that comes before `_outlast_signals` has run."""
    if not hasattr(signal, "sigwaitinfo"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _outlast_signals(_: int) -> None:
    """A terminal or scheduler signals every process, and the step must still end. A worker heeds its parent alone."""

    def wait_for_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent, daemon=True).start()


def rest_of_epoch(plan: Plan, steps_done: int) -> Epoch:
    epoch, place = divmod(steps_done, plan.steps_per_epoch)
    return plan.epoch(epoch)[place:]


def steps_until_repeats(plan: Plan, first: int, end: float) -> list[np.ndarray]:
    """The steps from `first` to before `end`, but none after those that have shown every example."""
    steps: list[np.ndarray] = []
    unseen = np.ones(len(plan.lengths), bool)
    while first + len(steps) < end and unseen.any():
        more = rest_of_epoch(plan, first + len(steps))[: int(min(end - first - len(steps), plan.steps_per_epoch))]
        before = unseen.sum()
        unseen[more.examples] = False
        steps += more
        if end == np.inf and len(more) == plan.steps_per_epoch and unseen.sum() == before:
            return steps + [np.array([index]) for index in np.flatnonzero(unseen)]  # any may still come
    return steps


def evaluation_sample(examples: int, most: int | None, seed: int) -> np.ndarray:
    return np.sort(permutation(examples, seed, "evaluation")[:most])


def evaluation_steps(split: Split, splitter: Splitter, most: int | None = None, seed: int = 0) -> list[np.ndarray]:
    """Every example of `split` once, or a sample of `most`, in steps that each hold one source."""
    drawn = evaluation_sample(len(split), most, seed)
    budget = _MICRO_BATCHES_PER_EVALUATION_STEP * splitter.micro_batch_tokens * splitter.ranks
    steps = []
    for start, end in pairwise(split.bounds):
        indices = drawn[(start <= drawn) & (drawn < end)]
        steps += [indices[first:last] for first, last in pairwise(cuts_by_tokens(split.lengths[indices], budget))]
    return steps
