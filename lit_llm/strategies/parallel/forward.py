"""The fast path, over ranks that share the work on one batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.model.forward import Forward, tree_states
from lit_llm.model.moe import members_of
from lit_llm.model.scoring import Scores, from_hidden
from lit_llm.model.tree import Tree
from lit_llm.strategies.parallel import context, vocabulary
from lit_llm.strategies.parallel.collectives import all_reduce
from lit_llm.strategies.parallel.pipeline import Stage
from lit_llm.trainer_settings import MICRO_BATCHES_PER_STAGE


@dataclass
class ProcessGroups:
    """This rank's share of a batch. It is filled in when the model is divided."""

    mesh: DeviceMesh
    stage: Stage | None = None
    divides_vocabulary: bool = False
    handed: Tensor | None = None  # within a schedule, what the stage before gave


@dataclass(frozen=True)
class ParallelForward(Forward):
    team: Any = None

    def score(self, model: PreTrainedModel, batch: Batch, summed: bool = False) -> Scores:
        """Every rank of the team gets all the scores."""
        stage, group = self.team.stage, self.team.mesh["pipeline"].get_group()
        if stage is None or self.team.handed is not None:
            return self._scores(model, batch, self.team.handed, summed)

        # With no backward pass to interleave, the stages simply take turns.
        arriving = None if stage.is_first else batch.input_ids.new_empty(self._shape(model, batch), dtype=torch.float32)
        if arriving is not None:
            dist.recv(arriving, group=group, group_src=group.rank() - 1)
        if stage.is_last:
            log_probs, correct = self._scores(model, batch, arriving, summed=False)
            found = torch.cat([log_probs, correct, self.routers.imbalance[None] if self.routers else log_probs[:1]])
        else:
            dist.send(self._passed_on(model, batch, arriving), group=group, group_dst=group.rank() + 1)
            found = batch.targets.new_empty(2 * len(batch.targets) + 1, dtype=torch.float32)
        dist.broadcast(found, group=group, group_src=group.size() - 1)
        if self.routers:
            self.routers.imbalance = found[-1]
        log_probs, correct = found[:-1].chunk(2)
        return Scores(log_probs.sum() if summed else log_probs, correct.bool())

    def train(self, model: PreTrainedModel, batches: Sequence[Batch], loss: Callable[[Batch], Tensor]) -> None:
        """Forward and backward through the pipeline. The last stage calls `loss`, which comes back to `score`."""
        runs = math.ceil(len(batches) / (MICRO_BATCHES_PER_STAGE * self.team.stage.group.size()))
        for start, end in pairwise(len(batches) * run // runs for run in range(runs + 1)):
            self._run_schedule(model, batches[start:end], loss)

    def _run_schedule(self, model: PreTrainedModel, batches: Sequence[Batch], loss: Callable[[Batch], Tensor]) -> None:
        stage = self.team.stage

        def forward(number: int, arriving: Tensor | None) -> Tensor:
            if not stage.is_last:
                return self._passed_on(model, batches[number], arriving)
            self.team.handed = arriving
            try:
                return loss(batches[number])
            finally:
                self.team.handed = None

        shapes = [self._shape(model, batch) for batch in batches]
        stage.run(forward, [tokens for tokens, _ in shapes], shapes[0][1], batches[0].input_ids.device)

    def _shape(self, model: PreTrainedModel, batch: Batch) -> tuple[int, int]:
        """Of what one stage gives the next: each token's hidden state, and its routing so far."""
        stretch = context.stretch_of(batch, self.team.mesh["context"].get_group())
        routing = 2 * self.routers.experts if self.routers else 0
        return stretch.stop - stretch.start, model.config.get_text_config().hidden_size + routing

    def _forward(self, model: PreTrainedModel, batch: Batch, arriving: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """For this rank's stretch of the row: what reaches the head, the routing, and the sequences' members."""
        group, width = self.team.mesh["context"].get_group(), model.config.get_text_config().hidden_size
        batch = context.padded(batch, group.size())
        stretch, layout = (
            context.stretch_of(batch, group),
            (batch.segments, batch.input_ids.device, self.kernel or "sdpa"),
        )
        tree = Tree(*layout) if group.size() == 1 else context.SpreadTree(*layout, group)
        if arriving is not None:
            self.team.stage.arriving = arriving[:, :width]
        with self.watching(batch, stretch.start):
            hidden = tree_states(model, batch.input_ids[stretch], batch.positions[stretch], tree)
        if not self.routers:
            nothing = hidden.new_zeros(len(hidden), 0, dtype=torch.float32)
            return hidden, nothing, nothing
        members = members_of(batch)[:, stretch]
        routing = self.routers.routing(members, is_load=torch.is_grad_enabled() and not batch.is_dummy)
        return hidden, routing if arriving is None else routing + arriving[:, width:], members

    def _passed_on(self, model: PreTrainedModel, batch: Batch, arriving: Tensor | None) -> Tensor:
        _, routing, _ = self._forward(model, batch, arriving)
        return torch.cat([self.team.stage.leaving.float(), routing], dim=1)

    def _scores(self, model: PreTrainedModel, batch: Batch, arriving: Tensor | None, summed: bool) -> Scores:
        assert self.logit_map is not None
        group, head = self.team.mesh["context"].get_group(), model.get_output_embeddings()
        hidden, routing, members = self._forward(model, batch, arriving)
        if self.routers:
            self.routers.balance(batch, members, routing, partial(all_reduce, group=group))
        stretch = context.stretch_of(batch, group)
        (own,) = ((batch.logit_indices >= stretch.start) & (batch.logit_indices < stretch.stop)).nonzero(as_tuple=True)
        scoring = hidden[batch.logit_indices[own] - stretch.start], batch.targets[own], head, self.logit_map
        if self.team.divides_vocabulary:
            log_probs, correct = vocabulary.scores(*scoring, self.team.mesh["tensor"])
        else:
            log_probs, correct = from_hidden(*scoring, summed)

        def from_all(values: Tensor) -> Tensor:
            return all_reduce(values.new_zeros(len(batch.targets)).index_copy(0, own, values), group)

        return Scores(
            all_reduce(log_probs.sum(), group) if summed else from_all(log_probs), from_all(correct.float()).bool()
        )
