"""DPO's reference: a table of log-probs, filled before they are needed, so that no second model stays in memory."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_llm import terminal
from lit_llm.batch import Batch
from lit_llm.checkpoint import format as checkpoints
from lit_llm.data.loader import steps_until_repeats
from lit_llm.errors import UserError, require
from lit_llm.model.forward import Forward
from lit_llm.model.layers import streamed
from lit_llm.model.loading import ModelSource
from lit_llm.model.self_check import choose_forward
from lit_llm.objectives import reference_table as tables
from lit_llm.policy import Policy
from lit_llm.terminal import counted
from lit_llm.training.module import PostTrainingModule
from lit_llm.tuning import Full

_SECONDS_BETWEEN_SAVES = 300  # so that a long pass that is cut short goes on from there
_ROUNDING = 2  # in the cache's key; raise it when the same settings come to round differently

Work = dict[str, list[np.ndarray]]  # for each split, steps of its pairs
Scorer = Callable[[Batch], Tensor]


class Reference:
    """`name` is another model's. With None, the reference is the policy as it is at step 0."""

    def __init__(self, name: str | None) -> None:
        self.name = None if name is None else str(Path(name).expanduser()) if str(name)[:1] == "~" else str(name)
        self._known: tables.Table = {}
        self._digest: str | None = None  # of the weights that gave what is known
        self._precision: str | None = None  # in which they gave it
        self._by_index: dict[str, Tensor] = {}

    def of(self, batch: Batch, split: str) -> Tensor:
        """[pairs, 2]: the log-probs of the chosen and the rejected answers."""
        return self._by_index[split][batch.indices]

    def check(self, module: PostTrainingModule) -> None:
        """At the start of each stage: see that the other model reads the same ids, without loading its weights."""
        self._by_index.clear()
        if self.name is not None:
            other, largest = self.source(module), module.data.prepared.largest("largest_id")
            ids = list(range(largest + 1))
            agrees = largest < other.config.get_text_config().vocab_size and (
                other.tokenizer.convert_ids_to_tokens(ids) == module.tokenizer.convert_ids_to_tokens(ids)
            )
            require(agrees, f"the reference {self.name} has another vocabulary than {module.source.name}")

    def require(self, module: PostTrainingModule, splits: Sequence[str]) -> None:
        """Make sure of the log-probs of all pairs of `splits` that the run will use. Every rank must call this."""
        if self._precision not in (None, module.trainer.precision) and not module.is_fitting:
            self._known, self._digest = {}, None  # a margin must not hold the difference between two precisions
        self._precision = module.trainer.precision
        work = {split: _steps(module, split) for split in splits if split not in self._by_index}
        if self._unknown(module, work):
            self._find(module, work)
        for split in work:
            digests = module.data.prepared.splits[split].column("digest").tolist()
            values = [self._known.get(digest, (torch.nan, torch.nan)) for digest in digests]
            self._by_index[split] = torch.tensor(values, device=module.device)

    def save(self, checkpoint: dict[str, Any]) -> None:
        saved = {"name": self.name, "digest": self._digest, "precision": self._precision}
        checkpoints.entry(checkpoint)["reference"] = saved | {"table": tables.to_tensors(self._known)}

    def load(self, checkpoint: dict[str, Any], module: PostTrainingModule) -> None:
        saved = checkpoints.entry(checkpoint).get("reference")
        if saved and module.is_fitting:
            checkpoints.require_same({"the reference": (saved["name"] or "step 0", self.name or "step 0")})
        if saved and saved["name"] == self.name:
            self._known = tables.from_tensors(saved["table"])
            self._digest, self._precision = saved["digest"], saved["precision"]
        if self.name is None and module.policy.digest is None:  # the policy itself was made from this checkpoint
            require(
                self._digest,
                "the checkpoint is not from DPO against its own step 0. To start DPO from it, export it and name the "
                "export as `pretrained` or in `adapters`; or name a `reference`",
            )
            module.policy.digest = self._digest

    def _unknown(self, module: PostTrainingModule, work: Work) -> Work:
        """`work` without the pairs that are known, and with each other one once."""
        seen, rest = set(self._known), Work()
        for split, steps in work.items():
            digests = module.data.prepared.splits[split].column("digest")
            for step in steps:
                new = {digest: i for i, digest in zip(step, digests[step].tolist(), strict=True) if digest not in seen}
                seen.update(new)
                if new:
                    rest.setdefault(split, []).append(np.array(list(new.values())))
        return rest

    def _find(self, module: PostTrainingModule, work: Work) -> None:
        """Take what the cache has, and compute the rest."""
        trainer, other = module.trainer, self._load(module) if self.name else None
        policy = other or module.policy
        require(
            self._digest in (None, policy.digest),
            f"the reference {policy.source.name} has other weights than when this run began",
        )
        self._digest = policy.digest
        arithmetic = [trainer.precision, module.tf32, module.device.type, version("transformers"), _ROUNDING]
        file = tables.cache_file([policy.at_step_0(), arithmetic])
        cached = trainer.strategy.broadcast(tables.read_cache(file) if trainer.is_global_zero else {})
        self._known = cached | self._known
        if not (work := self._unknown(module, work)):
            terminal.note("The reference's log-probs come from the cache")
            return
        with torch.no_grad(), self._scorer(module, other) as (score, forward):
            self._compute(module, work, score, forward, file)
        del other, policy, score
        gc.collect()  # models hold cycles, and training needs that memory now

    def _compute(self, module: PostTrainingModule, work: Work, score: Scorer, forward: Forward, file: Path) -> None:
        fresh: tables.Table = {}

        def save() -> None:
            if module.trainer.is_global_zero:
                tables.add_to_cache(file, fresh)

        total, saved_at = sum(len(step) for steps in work.values() for step in steps), time.monotonic()
        terminal.note(f"Computing the reference's log-probs, once, for {counted(total, 'pair')} ({', '.join(work)})")
        with terminal.progress() as bar:
            task = bar.add_task("Reference", total=total)
            for split, steps in work.items():
                digests = module.data.prepared.splits[split].column("digest")
                for indices, step in zip(
                    steps, module.data.loader_of(split, steps, forward.supports_trees), strict=True
                ):
                    order = torch.from_numpy(np.sort(indices)).to(module.device)
                    found = torch.zeros(len(order), 2, device=module.device)
                    for batch in step.to(module.device).micro_batches:
                        with module.trainer.precision_plugin.forward_context():
                            log_probs = batch.by_side(score(batch))
                        if not batch.is_dummy:
                            found[torch.searchsorted(order, batch.indices)] = log_probs
                    found = module.backend.summed(found)
                    require(found.isfinite().all(), "the reference gives log-probs that are not finite")
                    fresh.update(zip(digests[np.sort(indices)].tolist(), map(tuple, found.tolist()), strict=True))
                    bar.update(task, advance=len(indices), refresh=True)
                    if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                        save()
                        saved_at = time.monotonic()
        save()
        self._known |= fresh

    @contextmanager
    def _scorer(self, module: PostTrainingModule, other: Policy | None) -> Iterator[tuple[Scorer, Forward]]:
        """The cheapest way to the reference's log-probs: the policy itself if possible, and a second model if not."""
        policy = module.policy
        with ExitStack() as stack:
            if other is None and (policy.can_be_switched_off or policy.is_untouched):
                if policy.can_be_switched_off:
                    stack.enter_context(policy.tuning.switched_off(policy.model))
                stack.enter_context(module.patched())
                yield (lambda batch: module.backend.call(partial(module.score, batch)).log_probs), module.policy_forward
                return
            other = other or self._load(module)
            if module.backend.shards or (self.name and policy.tuning.quantizes):
                stack.enter_context(streamed(other.model, module.device, other.settle))
            else:
                other.place(module.device)
            forward = replace(self._route(module, other), projector=other.projector)
            for line in forward.fallbacks:
                if line not in module.policy_forward.fallbacks:
                    terminal.note(f"For the reference model: {line}")
            stack.enter_context(forward.patched())
            if self.name is None:
                stack.enter_context(module.working_weights(other.model))
            yield (lambda batch: forward.score(batch).log_probs), forward

    def _route(self, module: PostTrainingModule, other: Policy) -> Forward:
        """With the policy's kernels, so that both round alike, unless those cannot serve this model."""
        precision = module.trainer.precision_plugin.forward_context
        longest = module.data.prepared.largest("longest")
        choose = partial(choose_forward, other.model, longest, precision, module.device, with_dropout=False)
        with suppress(UserError):
            return choose(module.attention, module.kernels)
        return choose()

    def _load(self, module: PostTrainingModule) -> Policy:
        build, lazily = module.policy.build, module.backend.shards
        if self.name is not None:
            return Policy(self.source(module), Full(), build.for_inference(), lazily=lazily, with_digest=True)
        require(
            isinstance(module.source.pretrained, str),
            "these pairs are new to the run, and its model, which was handed over built, is no longer as it was at "
            "step 0; name the original model with `reference`",
        )
        return Policy(module.source, module.tuning, build, lazily=lazily)

    def source(self, module: PostTrainingModule) -> ModelSource:
        assert self.name is not None
        own = module.source
        other = ModelSource(self.name, cache_dir=own.cache_dir, trust_remote_code=own.trust_remote_code)
        # A model with no projector of its own sees the features as the policy did at step 0.
        return replace(other, projector={"path": own.projector_file}) if other.projector_file is None else other


def _steps(module: PostTrainingModule, split: str) -> list[np.ndarray]:
    """The steps to come. Training's are its own, so that the first margin is exactly 0 in any precision."""
    if split != "train":
        return module.data.evaluation_steps(split)
    return steps_until_repeats(module.data.plan, module.global_step, module.total_steps)
