"""Runs one optimizer step over any number of micro-batches, and evaluates a split."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_llm.batch import Batch, Step
from lit_llm.errors import UserError
from lit_llm.seeds import run_seed, seeded
from lit_llm.strategies.backend import with_gradients
from lit_llm.training.loss_normalization import Sums, Totals, micro_batch_loss
from lit_llm.training.metrics import Summarize, evaluation_metrics, expert_load_metrics
from lit_llm.training.setup import PlacedPolicy


class StepRunner:
    """A step is `begin` and then `optimize`, within which Lightning calls `next_loss` and `clip_gradients`.

    Attributes:
        forward_only_batches: The micro-batches that `total` has run for the current step.
    """

    def __init__(self, placed: PlacedPolicy, measure: Callable[[Batch], Sums], summarize: Summarize) -> None:
        self.placed = placed
        self.forward_only_batches: list[Batch] = []
        self._backend = placed.backend
        self._measure = measure
        self._summarize = summarize
        self._evaluated: dict[str, Totals] = defaultdict(Totals)

    def begin(self, step: Step, number: int, optimizer: Optimizer) -> str | None:
        """Start the step of this `number`, counted from 1. Gives the active set's description where that is new."""
        self._step = step
        self._number = number
        self._waiting = deque(step.micro_batches)
        self._sums = Sums()
        self._unchecked: Tensor | None = None  # the loss and the gradient's norm, while only the device knows them

        policy = self.placed.policy
        has_rotated = policy.active.turn_to(number - 1, optimizer)
        if has_rotated:
            self._backend.rewrap()
        is_new = has_rotated or policy.is_untouched
        policy.is_untouched = False
        self._metrics: dict[str, Any] = dict(policy.active.metrics())
        return policy.active.description() if is_new else None

    def optimize(self, optimizer: Optimizer, forward_backward: Callable[[], Any]) -> dict[str, Any]:
        """Run all micro-batches, update the weights, and give the step's metrics."""
        backend = self._backend
        active = self.placed.policy.active

        def all_micro_batches() -> Any:
            # Dropout's masks depend on the step's number alone, so resuming needs no random state.
            seeding = seeded(run_seed(), "step", self._number, backend.data_rank, device=backend.device)
            with self.placed.patched(), active.training_step(), seeding:
                return backend.run_micro_batches(forward_backward, len(self._waiting))

        optimizer.step(closure=all_micro_batches)
        active.after_step()
        optimizer.zero_grad(set_to_none=not backend.keeps_gradients)
        self.forward_only_batches = []
        if self._unchecked is not None:
            self._require_finite(*self._unchecked.tolist())
        if self._metrics["train/grad_norm"] is None:
            norm = backend.applied_norm()
            self._require_finite(0.0, norm)
            self._metrics["train/grad_norm"] = norm
        return {f"train/{name}": value for name, value in self._summarize(self._means).items()} | self._metrics

    def next_loss(self) -> Tensor:
        return self._backend.next_loss(self._waiting, self._loss)

    def clip_gradients(self, optimizer: Optimizer, limit: float | None, by_value: bool) -> None:
        """Record the step's metrics, see that its loss and gradient are finite, and clip."""
        weights = with_gradients(optimizer)
        norm = self._backend.gradient_norm(optimizer)
        loss = self._record(norm, lr=optimizer.param_groups[0]["lr"])
        values = torch.stack([loss, loss if norm is None else norm.to(loss)])
        if self._can_skip_on_device(optimizer, weights):
            # As a gradient scaler would say it. The CPU need not wait to decide, and learns of it afterwards.
            optimizer.found_inf = values.isfinite().all().logical_not().float()  # type: ignore[attr-defined]
            self._unchecked = values
        else:
            self._require_finite(*values.tolist())
        if norm is None or not limit:
            return
        if by_value:
            torch.nn.utils.clip_grad_value_(weights, limit)
        else:
            torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)

    def evaluate(self, step: Step) -> None:
        source = step.source or ""
        totals = self._evaluated[source] + Totals(Sums(), step.target_tokens, step.examples)
        with self.placed.patched():
            for batch in step.micro_batches:
                totals += Totals(self._sums_of(batch))
        self._evaluated[source] = totals

    def end_evaluation(self, prefix: str) -> dict[str, Tensor]:
        by_source = {
            source: replace(totals, sums=totals.sums.reduced(self._backend.all_reduce))
            for source, totals in self._evaluated.items()
        }
        self._evaluated.clear()
        return evaluation_metrics(prefix, by_source, self._summarize)

    @torch.no_grad()
    def total(self, steps: Iterable[Step], values_of: Callable[[Batch], Tensor], is_part_of_step: bool) -> Tensor:
        """The sum of `values_of` over all micro-batches of all ranks, outside Lightning's steps."""
        backend = self._backend
        total = torch.zeros((), device=backend.device)
        with self.placed.patched():
            for step in steps:
                if is_part_of_step:
                    self.forward_only_batches += step.micro_batches
                for batch in step.to(backend.device).micro_batches:
                    with backend.autocast():
                        values = backend.call(partial(values_of, batch))
                    if not batch.is_dummy:
                        total += values.sum()
        return backend.all_reduce(total)

    def _loss(self, batch: Batch) -> Tensor:
        sums = self._sums_of(batch)
        self._sums += sums.map(Tensor.detach)
        return micro_batch_loss(sums, self._step, self._backend.averaging_ranks)

    def _sums_of(self, batch: Batch) -> Sums:
        """The objective's sums with the routers' auxiliary loss. A dummy batch goes backward too, with weight 0."""
        sums = self._measure(batch)
        router_loss = self.placed.forward.router_loss
        router_weight = self.placed.settings.router_loss_weight
        if router_loss is not None and router_weight:
            sums += Sums(over_examples={"loss": router_weight * router_loss, "router_loss": router_loss})
        weight = 0 if batch.is_dummy else 1
        return sums.map(lambda value: value.float() * weight)

    def _record(self, norm: Tensor | None, lr: float) -> Tensor:
        """Keep the step's means over all ranks and its other metrics, and give the loss."""
        backend = self._backend
        sums = Sums(backend.from_last_stage(self._sums.over_tokens), backend.from_last_stage(self._sums.over_examples))
        self._means = sums.reduced(backend.all_reduce).means(self._step.target_tokens, self._step.examples)
        self._metrics |= {"train/grad_norm": norm, "train/lr": lr}
        routers = self.placed.forward.routers
        if routers:
            self._metrics |= expert_load_metrics(backend.reduce_all_ranks(routers.load, "sum"))
            routers.load = torch.zeros_like(routers.load)
        return self._means["loss"]

    def _can_skip_on_device(self, optimizer: Optimizer, weights: list[Tensor]) -> bool:
        backend = self._backend
        is_fused = type(optimizer) in (torch.optim.AdamW, torch.optim.Adam) and optimizer.param_groups[0]["fused"]
        # An optimizer of offloaded weights would read the flag without waiting for its copy to arrive.
        is_here = backend.device.type == "cpu" or all(weight.is_cuda for weight in weights)
        return bool(is_fused) and is_here and backend.can_skip_steps_on_device and not backend.scales_loss

    def _require_finite(self, loss: float, norm: float) -> None:
        # An fp16 scaler finds its scale by overflowing gradients, and skips those steps by itself.
        scales_loss = self._backend.scales_loss
        if math.isfinite(loss) and (math.isfinite(norm) or scales_loss):
            return
        problem = f"the gradient norm is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
        advice = "Try a lower optimizer.lr" + (", or bf16-mixed precision" if scales_loss else "")
        raise UserError(f"{problem} at step {self._number}, which was not applied. {advice}.")
