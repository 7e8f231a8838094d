"""The search for TRL's fastest settings on a GPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.jobs import Figures

MOST_ROWS = {False: 16, True: 64}  # in a micro-batch, by whether layers are checkpointed: where each search starts


@dataclass(frozen=True)
class TrlSettings:
    batch: int  # rows in a micro-batch
    checkpointing: bool
    dtype: str = "float32"  # of the loaded weights
    attention: str = "sdpa"
    padding_free: bool = False
    liger: bool = False

    def __str__(self) -> str:
        parts = [
            f"batches of {self.batch}",
            "checkpointing" if self.checkpointing else "no checkpointing",
            f"{self.dtype} weights",
            "padding-free" if self.padding_free else "padded",
            f"{self.attention} attention",
            "Liger" if self.liger else "no Liger",
        ]
        return ", ".join(parts)


def sweep(step_size: int, trial: Callable[[int, bool], Figures | None]) -> Iterator[Figures]:
    """The fastest run so far, after each trial. `trial(batch, checkpointing)` gives None if it runs out of memory.

    Without checkpointing and then with it, the batch shrinks until it fits, and then for as long as that is faster.
    """
    runs: list[Figures] = []
    trials: list[Figures] = []

    def fastest(finished: bool) -> Figures:
        best = min(runs, key=lambda figures: figures["seconds_per_step"])
        return {**best, "trials": list(trials), "sweep_finished": finished}

    for checkpointing, most_rows in MOST_ROWS.items():
        previous_seconds = math.inf
        for batch in (size for size in range(most_rows, 0, -1) if step_size % size == 0):
            figures = trial(batch, checkpointing)
            seconds = figures["seconds_per_step"] if figures else None
            trials.append({"batch": batch, "checkpointing": checkpointing, "seconds_per_step": seconds})
            if figures is None:
                continue
            runs.append(figures)
            yield fastest(finished=False)
            if seconds >= previous_seconds:
                break
            previous_seconds = seconds
    if not runs:
        raise MemoryError("not even one row a micro-batch fits, with checkpointing")
    yield fastest(finished=True)
