"""A model's forward pass over a micro-batch: as one prefix tree, or on the plain path one sequence at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.compat.transformers import attention_implementation
from lit_llm.model.architecture import text_model
from lit_llm.model.attention import TREE_ATTENTION, Unsupported
from lit_llm.model.dropout import without_dropout
from lit_llm.model.kernels.fusing import Fusing, fused
from lit_llm.model.kernels.recurrence import ScanKernel
from lit_llm.model.logits import LazyLogits
from lit_llm.model.mixers import is_purely_recurrent, mixing_trees
from lit_llm.model.moe import Routers, members_of
from lit_llm.model.projector import Projector
from lit_llm.model.scoring import LogitMap, Scores, from_hidden, from_logits
from lit_llm.model.tree import Kernel, Tree


@dataclass(frozen=True)
class Forward:
    """A model with the kernels that it runs on. `self_check.choose_forward` finds the fastest that are exact.

    Attributes:
        kernel: The kernel of tree attention. With None, the model's own attention runs on one sequence at a time.
        logit_map: The scale and soft cap that follow the head. With None, the model makes its own logits.
        reason: Why there is no `kernel`.
        fusing: The kernels for the norms, MLPs and RoPE. With None, the model's own code runs.
        fallbacks: For each slower path that is taken, one line for the user that gives the reason.
        scans: The kernel that recurrent layers run on, in a prefix tree.
    """

    model: PreTrainedModel = field(repr=False, compare=False)
    kernel: Kernel | None = None
    logit_map: LogitMap | None = None
    reason: str | None = None
    routers: Routers | None = None
    projector: Projector | None = None
    fusing: Fusing | None = None
    fallbacks: tuple[str, ...] = ()
    with_dropout: bool = True
    scans: ScanKernel = "torch"

    @property
    def supports_trees(self) -> bool:
        return self.kernel is not None

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Context that enables tree attention and fused kernels, for forward and backward.

        Outside it the model is an ordinary one, and can generate.
        """
        model = self.model
        text = text_model(model)
        own_attention = attention_implementation(text)
        with ExitStack() as stack:
            stack.enter_context(fused(model, self.fusing))
            if self.kernel and own_attention != TREE_ATTENTION and not is_purely_recurrent(text):
                stack.callback(text.set_attn_implementation, {"": own_attention})
                text.set_attn_implementation({"": TREE_ATTENTION})
                if attention_implementation(text) != TREE_ATTENTION:
                    raise Unsupported("its attention cannot be replaced")
            if self.kernel:
                stack.enter_context(mixing_trees(model, self.scans))
            if not self.with_dropout:
                stack.enter_context(without_dropout(model))
            yield

    def hidden_states(self, batch: Batch) -> Tensor:
        """[targets, width]: the head's input for each target token."""
        with self.hooked(batch):
            if self.kernel:
                tree = Tree(batch.segments, batch.input_ids.device, self.kernel)
                hidden = tree_states(self.model, batch.input_ids, batch.positions, tree)
            else:
                hidden = torch.cat([_head_input(self.model, row) for row in _rows(batch)])
        self._record_routing(batch)
        return hidden.index_select(0, batch.logit_indices)

    def logits(self, batch: Batch) -> LazyLogits:
        """The logits of the target tokens, for `summed_over_chunks`. It needs a `logit_map`."""
        assert self.logit_map is not None
        return LazyLogits(self.hidden_states(batch), self.model.get_output_embeddings(), self.logit_map)

    def score(self, batch: Batch, summed: bool = False) -> Scores:
        """The log-prob of each target token, or with `summed` their sum, which is cheaper to train on."""
        if self.logit_map is not None:
            head = self.model.get_output_embeddings()
            return from_hidden(self.hidden_states(batch), batch.targets, head, self.logit_map, summed, self.fusing)
        with self.hooked(batch):
            logits = torch.cat([self.model(input_ids=row, use_cache=False).logits[0] for row in _rows(batch)])
        self._record_routing(batch)
        log_probs, correct = from_logits(logits.index_select(0, batch.logit_indices), batch.targets)
        return Scores(log_probs.sum() if summed else log_probs, correct)

    @property
    def router_loss(self) -> Tensor | None:
        """A mixture of experts' auxiliary loss on the last micro-batch, summed over its examples."""
        return self.routers.imbalance if self.routers else None

    @contextmanager
    def hooked(self, batch: Batch, start: int = 0) -> Iterator[None]:
        """Context that records the routers' logits and feeds in features, for the batch's tokens from `start` on."""
        with ExitStack() as stack:
            if self.routers:
                stack.enter_context(self.routers.recording())
            if self.projector:
                assert batch.frames is not None and batch.frame_places is not None
                stack.enter_context(self.projector.replacing(batch.frames, batch.frame_places - start))
            yield

    def _record_routing(self, batch: Batch) -> None:
        if self.routers:
            members = members_of(batch)
            routing = self.routers.routing(members, is_load=torch.is_grad_enabled() and not batch.is_dummy)
            self.routers.balance(batch, members, routing, summed=lambda totals: totals)


def _rows(batch: Batch) -> list[Tensor]:
    assert all(segment.parent < 0 for segment in batch.segments), "the plain path takes no shared prefixes"
    rows = [batch.input_ids[None, segment.start : segment.end] for segment in batch.segments]
    return rows + [rows[0][:, :2]] * batch.dummy_rows


def tree_states(model: PreTrainedModel, input_ids: Tensor, positions: Tensor, tree: Tree) -> Tensor:
    # With no mask, transformers would look at the positions' values, and so wait for the device.
    mask = torch.ones_like(input_ids, dtype=torch.bool)[None]
    return _head_input(model, input_ids[None], position_ids=positions[None], attention_mask=mask, prefix_tree=tree)


def _head_input(model: PreTrainedModel, input_ids: Tensor, **inputs: Any) -> Tensor:
    """[tokens, width]: the hidden states that the model passes to its head, after any scaling of its own."""
    captured = []

    def intercept(head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        captured.append(arguments[0])
        return arguments[0][:, :1].detach()  # the rest of the model's forward pass needs something to work on

    with model.get_output_embeddings().register_forward_pre_hook(intercept, prepend=True):
        model(input_ids=input_ids, **inputs, use_cache=False)
    (hidden,) = captured
    return hidden[0]
