"""The ways from a batch to its scores: the fast path, and the plain one for models that it cannot serve."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.model.attention import TREE_ATTENTION, Unsupported
from lit_llm.model.fusing import Fusing, fused
from lit_llm.model.moe import Routers, members_of
from lit_llm.model.projector import Projector
from lit_llm.model.scoring import LogitMap, Scores, from_hidden, from_logits
from lit_llm.model.tree import Kernel, Tree


@dataclass(frozen=True)
class Forward:
    """How a model scores batches. `self_check.choose_forward` finds the fastest that is exact.

    Attributes:
        kernel: Tree attention's. With None, each sequence gets a row of its own, and the model's own attention.
        logit_map: What follows the head. With None, the model makes its own logits, for all of a sequence.
        reason: Why there is no `kernel`.
        fusing: What runs the norms, MLPs and RoPE. With None, the model's own code.
        fallbacks: For each slower path that is taken, one line for the user that gives the reason.
    """

    kernel: Kernel | None = None
    logit_map: LogitMap | None = None
    reason: str | None = None
    routers: Routers | None = None
    projector: Projector | None = None
    fusing: Fusing | None = None
    fallbacks: tuple[str, ...] = ()

    @property
    def supports_trees(self) -> bool:
        return self.kernel is not None

    @contextmanager
    def patched(self, model: PreTrainedModel) -> Iterator[None]:
        """Wrap `score` and its backward pass in this. Outside it the model is an ordinary one, and can generate."""
        with ExitStack() as stack:
            stack.enter_context(fused(model, self.fusing))
            if self.kernel and (own := model.config._attn_implementation) != TREE_ATTENTION:
                stack.callback(model.set_attn_implementation, own)
                model.set_attn_implementation(TREE_ATTENTION)
                if model.config._attn_implementation != TREE_ATTENTION:
                    raise Unsupported("its attention cannot be exchanged")
            yield

    @contextmanager
    def watching(self, batch: Batch, start: int = 0) -> Iterator[None]:
        """Around the model's forward pass over a batch's tokens, from the one numbered `start` on."""
        with ExitStack() as stack:
            if self.routers:
                stack.enter_context(self.routers.watching())
            if self.projector:
                stack.enter_context(self.projector.feeding(batch, start))
            yield

    def score(self, model: PreTrainedModel, batch: Batch, summed: bool = False) -> Scores:
        """The log-prob of each of the batch's targets, or with `summed` their sum, which is cheaper to train on."""
        with self.watching(batch):
            outputs = self._outputs(model, batch).index_select(0, batch.logit_indices)
        if self.routers:
            members = members_of(batch)
            routing = self.routers.routing(members, is_load=torch.is_grad_enabled() and not batch.is_dummy)
            self.routers.balance(batch, members, routing, summed=lambda totals: totals)
        if self.logit_map is not None:
            return from_hidden(outputs, batch.targets, model.get_output_embeddings(), self.logit_map, summed)
        log_probs, correct = from_logits(outputs, batch.targets)
        return Scores(log_probs.sum() if summed else log_probs, correct)

    def _outputs(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """For each token its hidden state, or with no `logit_map` its logits."""
        if self.logit_map is None:
            return torch.cat([model(input_ids=row, use_cache=False).logits[0] for row in _rows(batch)])
        if self.kernel is None:
            return torch.cat([hidden_states(model, row) for row in _rows(batch)])
        tree = Tree(batch.segments, batch.input_ids.device, self.kernel)
        return tree_states(model, batch.input_ids, batch.positions, tree)


def _rows(batch: Batch) -> list[Tensor]:
    assert all(segment.parent < 0 for segment in batch.segments), "the plain path takes batches that share nothing"
    rows = [batch.input_ids[None, segment.start : segment.end] for segment in batch.segments]
    return rows + [rows[0][:, :2]] * batch.dummy_rows


def tree_states(model: PreTrainedModel, input_ids: Tensor, positions: Tensor, tree: Tree) -> Tensor:
    # With no mask, transformers would look at the positions' values, and so wait for the device.
    mask = torch.ones_like(input_ids, dtype=torch.bool)[None]
    return hidden_states(model, input_ids[None], position_ids=positions[None], attention_mask=mask, prefix_tree=tree)


def hidden_states(model: PreTrainedModel, input_ids: Tensor, **inputs: Any) -> Tensor:
    """[tokens, width]: what the model hands to its head, whatever it does on the way there."""
    handed = []

    def intercept(head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        handed.append(arguments[0])
        return arguments[0][:, :1].detach()  # the rest of the model's forward pass needs something to work on

    with model.get_output_embeddings().register_forward_pre_hook(intercept, prepend=True):
        model(input_ids=input_ids, **inputs, use_cache=False)
    (hidden,) = handed
    return hidden[0]
