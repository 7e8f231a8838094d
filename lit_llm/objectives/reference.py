"""The reference: a table of log-probs, filled before they are needed, so that no second model stays in memory."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lit_llm import terminal
from lit_llm.batch import Batch, Step
from lit_llm.checkpoint import reference_table as tables
from lit_llm.checkpoint.reference_table import ReferenceState
from lit_llm.data.dataset import Split
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import require
from lit_llm.model.scoring import Scores
from lit_llm.policy import Policy
from lit_llm.strategies.backend import Backend
from lit_llm.terminal import counted
from lit_llm.training.setup import PlacedPolicy

_SECONDS_BETWEEN_SAVES = 300  # so that a long computation that is cut short goes on from there
_ROUNDING = 2  # in the cache's key; raise it when the same settings come to round differently

Scorer = Callable[[Batch], Scores]


@dataclass(frozen=True)
class Wanted:
    """The `examples` of a split whose log-probs are needed, in the `steps` that will take them."""

    examples: Split
    steps: list[np.ndarray]


Work = dict[str, Wanted]  # by split


class Reference:
    """`name` is another model's. With None, the reference is the policy as it is at step 0."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.state = ReferenceState(name)
        self.examples: dict[str, Split] = {}  # by split, what it has scored
        self._by_index: dict[str, Tensor] = {}

    def of(self, batch: Batch, split: str) -> Tensor:
        """[examples, 2]: the log-probs of the chosen and the rejected side."""
        return self._by_index[split][batch.indices]

    def forget_indices(self) -> None:
        """At the start of each stage, whose data may be new."""
        self.examples.clear()
        self._by_index.clear()

    def has(self, split: str) -> bool:
        return split in self._by_index

    def restore(self, saved: ReferenceState | None, policy: Policy, objective: str) -> None:
        if saved and saved.name == self.name:
            self.state = saved
        if self.name is None and policy.digest is None:  # the policy itself was made from this checkpoint
            require(
                self.state.digest,
                f"the checkpoint is not from {objective} against its own step 0. To start {objective} from it, export "
                "it and name the export as `pretrained` or in `adapters`; or name a `reference`",
            )
            policy.digest = self.state.digest

    def require(self, work: Work, placed: PlacedPolicy, data: PostTrainingData, is_fitting: bool) -> None:
        """Make sure of the log-probs of all examples in `work`. Every rank must call this."""
        precision = placed.backend.precision
        if self.state.precision not in (None, precision) and not is_fitting:
            self.state = ReferenceState(self.name)  # a margin must not hold the difference between two precisions
        self.state.precision = precision
        if self._unknown(work):
            self._find(work, placed, data)
            gc.collect()  # a second model holds cycles, and training needs that memory now
        for split, wanted in work.items():
            digests = wanted.examples.digests.tolist()
            values = [self.state.table.get(digest, (torch.nan, torch.nan)) for digest in digests]
            self.examples[split] = wanted.examples
            self._by_index[split] = torch.tensor(values, device=placed.backend.device)

    def _unknown(self, work: Work) -> Work:
        """`work` without the examples that are known, and with each other one once."""
        seen = set(self.state.table)
        unknown: Work = {}
        for split, wanted in work.items():
            digests = wanted.examples.digests
            for step in wanted.steps:
                new = {digest: i for i, digest in zip(step, digests[step].tolist(), strict=True) if digest not in seen}
                seen.update(new)
                if new:
                    unknown.setdefault(split, replace(wanted, steps=[])).steps.append(np.array(list(new.values())))
        return unknown

    def _find(self, work: Work, placed: PlacedPolicy, data: PostTrainingData) -> None:
        """Take what the cache has, and compute the rest."""
        backend = placed.backend
        named = placed.load_frozen(self.name) if self.name else None
        reference = named or placed.policy
        problem = f"the reference {reference.source.name} has other weights than when this run began"
        require(self.state.digest in (None, reference.digest), problem)
        self.state.digest = reference.digest

        arithmetic = [backend.precision, placed.settings.tf32, backend.device.type, version("transformers"), _ROUNDING]
        file = tables.cache_file([reference.at_step_0(), arithmetic])
        cached = backend.strategy.broadcast(tables.read_cache(file) if backend.strategy.is_global_zero else {})
        self.state.table = cached | self.state.table
        work = self._unknown(work)
        if not work:
            terminal.note("The reference's log-probs come from the cache")
            return
        with torch.no_grad(), _scorer(placed, named) as (score, supports_trees):
            self.state.table |= _computed(work, data, backend, score, supports_trees, file)


def _computed(
    work: Work, data: PostTrainingData, backend: Backend, score: Scorer, supports_trees: bool, cache: Path
) -> tables.Table:
    table: tables.Table = {}
    saves = backend.strategy.is_global_zero
    total = sum(len(step) for wanted in work.values() for step in wanted.steps)
    amount = counted(total, "pair" if data.pairs else "example")
    terminal.note(f"Computing the reference's log-probs, once, for {amount} ({', '.join(work)})")
    saved_at = time.monotonic()
    with terminal.progress() as bar:
        task = bar.add_task("Reference", total=total)
        for split, wanted in work.items():
            digests = wanted.examples.digests
            loader = data.loader_of(split, wanted.steps, supports_trees, wanted.examples)
            for indices, step in zip(map(np.sort, wanted.steps), loader, strict=True):
                log_probs = _step_log_probs(step, indices, backend, score)
                table.update(zip(digests[indices].tolist(), map(tuple, log_probs.tolist()), strict=True))
                bar.update(task, advance=len(indices), refresh=True)
                if saves and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    saves = tables.add_to_cache(cache, table)
                    saved_at = time.monotonic()
    if saves:
        tables.add_to_cache(cache, table)
    return table


def _step_log_probs(step: Step, sorted_indices: np.ndarray, backend: Backend, score: Scorer) -> Tensor:
    """[examples, 2], for the examples of all ranks."""
    order = torch.from_numpy(sorted_indices).to(backend.device)
    found = torch.zeros(len(order), 2, device=backend.device)
    for batch in step.to(backend.device).micro_batches:
        with backend.autocast():
            log_probs = batch.by_side(score(batch).log_probs)
        if not batch.is_dummy:
            found[torch.searchsorted(order, batch.indices)] = log_probs
    found = backend.all_reduce(found)
    require(found.isfinite().all(), "the reference gives log-probs that are not finite")
    return found


@contextmanager
def _scorer(placed: PlacedPolicy, named: Policy | None) -> Iterator[tuple[Scorer, bool]]:
    """The cheapest way to the reference's scores, and whether it takes prefix trees: the policy itself if possible."""
    policy = placed.policy
    if named is not None:
        with placed.beside(named, "reference", saves_memory=policy.tuning.quantizes) as forward, forward.patched():
            yield forward.score, forward.supports_trees
    elif policy.can_be_switched_off or policy.is_untouched:
        switched_off = policy.tuning.switched_off(policy.model) if policy.can_be_switched_off else nullcontext()
        with switched_off, placed.patched():
            yield lambda batch: placed.backend.call(partial(placed.forward.score, batch)), placed.forward.supports_trees
    else:
        require(
            isinstance(policy.source.pretrained, str),
            "these rows are new to the run, and its model, which was handed over built, is no longer as it was at "
            "step 0; name the original model with `reference`",
        )
        original = Policy(policy.source, policy.tuning, policy.build, lazily=placed.backend.shards)
        placement = placed.beside(original, "reference", saves_memory=False)
        with placement as forward, forward.patched(), placed.working_weights(original.model):
            yield forward.score, forward.supports_trees
