"""The forward pass over a micro-batch that several ranks compute together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lit_llm.batch import Batch
from lit_llm.errors import UserError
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
    """This rank's place in the device mesh. The other fields are set when the model is sharded."""

    mesh: DeviceMesh
    stage: Stage | None = None
    shards_vocabulary: bool = False
    stage_input: Tensor | None = None  # within a pipeline schedule, the output of the previous stage


@dataclass(frozen=True)
class ParallelForward(Forward):
    groups: ProcessGroups = field(kw_only=True)

    def hidden_states(self, batch: Batch) -> Tensor:
        raise UserError("under model parallelism no rank has all hidden states; use fsdp for this objective")

    def score(self, batch: Batch, summed: bool = False) -> Scores:
        """Every model-parallel rank gets all the scores."""
        stage = self.groups.stage
        if stage is None or self.groups.stage_input is not None:
            return self._scores(batch, self.groups.stage_input, summed)

        # With no backward pass to interleave, the stages simply take turns.
        group = stage.group
        stage_input = None
        if not stage.is_first:
            stage_input = batch.input_ids.new_empty(self._shape(batch), dtype=torch.float32)
            dist.recv(stage_input, group=group, group_src=group.rank() - 1)
        if stage.is_last:
            log_probs, correct = self._scores(batch, stage_input, summed=False)
            results = torch.cat([log_probs, correct, self.routers.imbalance[None] if self.routers else log_probs[:1]])
        else:
            dist.send(self._stage_output(stage, batch, stage_input), group=group, group_dst=group.rank() + 1)
            results = batch.targets.new_empty(2 * len(batch.targets) + 1, dtype=torch.float32)
        dist.broadcast(results, group=group, group_src=group.size() - 1)
        if self.routers:
            self.routers.imbalance = results[-1]
        log_probs, correct = results[:-1].chunk(2)
        return Scores(log_probs.sum() if summed else log_probs, correct.bool())

    def run_pipeline(self, stage: Stage, batches: Sequence[Batch], loss: Callable[[Batch], Tensor]) -> None:
        """Forward and backward through the pipeline. The last stage calls `loss`, which calls `score`."""
        runs = math.ceil(len(batches) / (MICRO_BATCHES_PER_STAGE * stage.group.size()))
        for start, end in pairwise(len(batches) * run // runs for run in range(runs + 1)):
            self._run_schedule(stage, batches[start:end], loss)

    def _run_schedule(self, stage: Stage, batches: Sequence[Batch], loss: Callable[[Batch], Tensor]) -> None:
        def forward(number: int, stage_input: Tensor | None) -> Tensor:
            if not stage.is_last:
                return self._stage_output(stage, batches[number], stage_input)
            self.groups.stage_input = stage_input
            try:
                return loss(batches[number])
            finally:
                self.groups.stage_input = None

        shapes = [self._shape(batch) for batch in batches]
        stage.run(forward, [tokens for tokens, _ in shapes], width=shapes[0][1], device=batches[0].input_ids.device)

    def _shape(self, batch: Batch) -> tuple[int, int]:
        """The shape of a stage's output: each token's hidden state, and its routing so far."""
        own = context.local_tokens(batch, self.groups.mesh["context"].get_group())
        routing = 2 * self.routers.experts if self.routers else 0
        return own.stop - own.start, self.model.config.get_text_config().hidden_size + routing

    def _local_forward(self, batch: Batch, stage_input: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """For this rank's tokens: the head's input, the routing, and which sequences each token belongs to."""
        group = self.groups.mesh["context"].get_group()
        width = self.model.config.get_text_config().hidden_size
        batch = context.padded(batch, group.size())
        own = context.local_tokens(batch, group)
        layout = (batch.segments, batch.input_ids.device, self.kernel or "sdpa")
        tree = Tree(*layout) if group.size() == 1 else context.ContextParallelTree(*layout, group)
        if self.groups.stage and stage_input is not None:
            self.groups.stage.input = stage_input[:, :width]
        with self.hooked(batch, own.start):
            hidden = tree_states(self.model, batch.input_ids[own], batch.positions[own], tree)
        if not self.routers:
            empty = hidden.new_zeros(len(hidden), 0, dtype=torch.float32)
            return hidden, empty, empty
        members = members_of(batch)[:, own]
        routing = self.routers.routing(members, is_load=torch.is_grad_enabled() and not batch.is_dummy)
        return hidden, routing if stage_input is None else routing + stage_input[:, width:], members

    def _stage_output(self, stage: Stage, batch: Batch, stage_input: Tensor | None) -> Tensor:
        _, routing, _ = self._local_forward(batch, stage_input)
        assert stage.output is not None
        return torch.cat([stage.output.float(), routing], dim=1)

    def _scores(self, batch: Batch, stage_input: Tensor | None, summed: bool) -> Scores:
        assert self.logit_map is not None
        group = self.groups.mesh["context"].get_group()
        hidden, routing, members = self._local_forward(batch, stage_input)
        if self.routers:
            self.routers.balance(batch, members, routing, partial(all_reduce, group=group))
        tokens = context.local_tokens(batch, group)
        (own,) = ((batch.logit_indices >= tokens.start) & (batch.logit_indices < tokens.stop)).nonzero(as_tuple=True)
        hidden = hidden[batch.logit_indices[own] - tokens.start]
        targets = batch.targets[own]
        head = self.model.get_output_embeddings()
        if self.groups.shards_vocabulary:
            log_probs, correct = vocabulary.scores(hidden, targets, head, self.logit_map, self.groups.mesh["tensor"])
        else:
            log_probs, correct = from_hidden(hidden, targets, head, self.logit_map, summed, self.fusing)

        def all_gather(values: Tensor) -> Tensor:
            return all_reduce(values.new_zeros(len(batch.targets)).index_copy(0, own, values), group)

        log_probs = all_reduce(log_probs.sum(), group) if summed else all_gather(log_probs)
        return Scores(log_probs, all_gather(correct.float()).bool())
