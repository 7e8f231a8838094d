"""A few random sequences, on which the self-check compares a `Forward` with the model's own code."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel

from lit_llm.batch import Batch, Segment
from lit_llm.errors import UserError, first_line, raise_if_out_of_memory
from lit_llm.model.architecture import untrainable
from lit_llm.model.attention import Unsupported
from lit_llm.model.forward import Forward, tree_states
from lit_llm.model.kernel_check import attention_mismatch
from lit_llm.model.layers import weights_outside
from lit_llm.model.scoring import LogitMap, from_logits
from lit_llm.model.tree import AttentionSpec, Tree

# One sequence by itself, then a shared prefix with two branches. No later token's index equals its position.
_SEGMENTS = (Segment(0, 7, -1), Segment(7, 12, -1), Segment(12, 16, 1), Segment(16, 22, 1))
_SEQUENCES = (list(range(7)), list(range(7, 16)), [*range(7, 12), *range(16, 22)])
_TOKEN_INDICES = [index for sequence in _SEQUENCES for index in sequence]

# The backward pass starts from this target alone. Its token has another sequence, a sibling branch and later tokens
# that it must not see. Their gradients are then exactly zero, in any precision.
_WATCHED_TARGET = _TOKEN_INDICES.index(19)
_WEAKEST_INFLUENCE = 1e-3  # a token that has this share of the largest gradient must have some gradient on any path

# The mean error of a log-prob that rounding explains, as a share of the largest logit.
_FP32_ERROR = 1e-5
_HALF_ERROR = 5e-3
# The relative error of a gradient that rounding explains, beyond that of the log-probs.
_FP32_GRADIENT_ERROR = 1e-3
_HALF_GRADIENT_ERROR = 0.25

Precision = Callable[[], AbstractContextManager]


@dataclass(frozen=True)
class _Expected:
    """What the model's own code gives in one precision."""

    precision: Precision
    log_probs: Tensor  # [targets]
    gradient: Tensor  # [tokens, width] of the watched target's log-prob, by each token's embedding
    tolerance: float
    gradient_tolerance: float


class Probe:
    """A few random sequences, and the results that the model's own code gives for them."""

    def __init__(self, model: PreTrainedModel, precision: Precision, device: torch.device) -> None:
        self.model = model
        self.precision = precision
        self.device = device
        vocabulary = min(model.config.get_text_config().vocab_size, 1000)
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(vocabulary, (_SEGMENTS[-1].end,), generator=generator).to(device)
        self.token_indices = torch.tensor(_TOKEN_INDICES, device=device)
        self.targets = torch.randint(vocabulary, self.token_indices.shape, generator=generator).to(device)

        # fp32 shows the smallest errors, but only the run's own precision reaches the kernels that it will use.
        with precision():
            autocasts = torch.is_autocast_enabled(device.type)
        in_fp32 = all(weight.dtype == torch.float32 for weight in weights_outside(model))
        self.in_half = autocasts or not in_fp32
        precisions: list[Precision] = [nullcontext, precision] if autocasts and in_fp32 else [precision]
        try:
            self.expected = [self._own_results(context) for context in precisions]
        except UserError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise untrainable(model.config, f"its own code fails on a row of text ({first_line(error)})") from error

    def logit_map(self) -> LogitMap | None:
        """Find the scale and soft cap from what the model makes of a tiny and a huge output of its head."""
        tiny = 2.0**-10
        huge = 2.0**40

        def substitute(head: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return torch.tensor([[[tiny], [huge]]], device=output.device).repeat(1, 1, output.shape[-1])

        try:
            with self.precision(), self.model.get_output_embeddings().register_forward_hook(substitute):
                logits = self.model(input_ids=self.ids[None, :2], use_cache=False).logits[0]
        except Exception as error:
            raise_if_out_of_memory(error)
            return None
        small, large = logits[:, 0].tolist()
        scale = 1.0 if abs(small / tiny - 1) < 1e-6 else small / tiny
        return LogitMap(logits.shape[-1], scale, cap=large if large < scale * huge / 2 else None)

    def mismatch(self, forward: Forward) -> str | None:
        """Why `forward` does not give the model's own results, if it does not."""
        where = " on packed sequences" if forward.kernel else ""
        try:
            for expected in self.expected:
                difference = self._compare(forward, expected)
                if difference:
                    return difference + where
            if forward.kernel:
                return attention_mismatch(self.specs(forward), forward.kernel, self.device)
        except Unsupported as error:
            return str(error)
        except Exception as error:
            raise_if_out_of_memory(error)
            return f"it fails{where} ({first_line(error)})"
        return None

    def specs(self, forward: Forward) -> list[AttentionSpec]:
        """Each kind of attention that the layers ask for, in the run's precision."""
        batch = self._tree()
        tree = Tree(batch.segments, self.device, forward.kernel or "sdpa")
        with self.precision(), forward.patched():
            tree_states(self.model, batch.input_ids, batch.positions, tree)
        return list(dict.fromkeys(tree.specs))

    def _own_results(self, precision: Precision) -> _Expected:
        # One call reads the weights once. The padding comes last, where no token of a causal model sees it.
        padded = self.ids[nn.utils.rnn.pad_sequence(list(map(torch.tensor, _SEQUENCES)), batch_first=True)]
        rows: list[Tensor] = []

        def score() -> Tensor:
            logits = self.model(input_ids=padded, use_cache=False).logits
            rows.extend(row[: len(sequence)] for row, sequence in zip(logits, _SEQUENCES, strict=True))
            return from_logits(torch.cat(rows), self.targets).log_probs

        with precision():
            log_probs, (by_row,) = self._forward_and_backward(score)
            autocasts = torch.is_autocast_enabled(self.device.type)
        rounds = autocasts or self.model.dtype != torch.float32 or torch.get_float32_matmul_precision() != "highest"
        tolerance = (_HALF_ERROR if rounds else _FP32_ERROR) * max(torch.cat(rows).abs().max().item(), 1.0)
        sees_ahead = (rows[1][:5] - rows[2][:5]).abs().mean() > tolerance  # both begin with the same five tokens
        if sees_ahead:
            reason = "it attends to later tokens, and would see its targets; try is_decoder: true"
            raise untrainable(self.model.config, reason)

        unpadded = [row[: len(sequence)] for row, sequence in zip(by_row, _SEQUENCES, strict=True)]
        gradient_tolerance = tolerance + (_HALF_GRADIENT_ERROR if rounds else _FP32_GRADIENT_ERROR)
        return _Expected(precision, log_probs, self._by_token(torch.cat(unpadded)), tolerance, gradient_tolerance)

    def _compare(self, forward: Forward, expected: _Expected) -> str | None:
        batch = self._tree() if forward.kernel else self._rows()
        with torch.enable_grad(), expected.precision(), forward.patched():
            log_probs, by_call = self._forward_and_backward(lambda: forward.score(batch).log_probs)
        gradient = torch.cat([rows[0] for rows in by_call])
        if not forward.kernel:
            gradient = self._by_token(gradient)

        error = (log_probs - expected.log_probs).abs().mean().item()
        if not error <= expected.tolerance:
            return f"its log-probs are off by {error:.1e}"
        if not gradient.isfinite().all():
            return "its gradients are not finite"
        influence = gradient.abs().amax(1)
        own_influence = expected.gradient.abs().amax(1)
        is_hidden = torch.ones_like(influence, dtype=torch.bool)
        is_hidden[[index for index in _SEQUENCES[2] if index <= _TOKEN_INDICES[_WATCHED_TARGET]]] = False
        if (is_hidden & (own_influence == 0) & (influence > 0)).any():
            return "a token sees tokens that the mask should hide"
        if ((own_influence > _WEAKEST_INFLUENCE * own_influence.max()) & (influence == 0)).any():
            return "a token does not see all of the tokens before it"
        error = (gradient - expected.gradient).norm().item()
        size = expected.gradient.norm().item()
        if error > expected.gradient_tolerance * size:
            return f"its gradients are off by {error / max(size, error):.1%}"
        return None

    def _forward_and_backward(self, score: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The log-probs that `score` gives, and the watched target's gradient by the embeddings of each model call."""
        embedded: list[Tensor] = []

        def watch(embeddings: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # some models scale their embeddings in index

        # A model that is streamed to the device a layer at a time swaps each weight's data before the backward pass.
        keeping_data = saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.enable_grad(), keeping_data, self.model.get_input_embeddings().register_forward_hook(watch):
            log_probs = score()
            watched = log_probs[_WATCHED_TARGET]
        with torch.autocast(self.device.type, enabled=False):
            gradients = torch.autograd.grad(watched, embedded, materialize_grads=True)
        return log_probs.detach(), [gradient.float() for gradient in gradients]

    def _by_token(self, by_target: Tensor) -> Tensor:
        """Sums the rows of the tokens that sequences share."""
        return by_target.new_zeros(len(self.ids), by_target.shape[1]).index_add_(0, self.token_indices, by_target)

    def _tree(self) -> Batch:
        positions = torch.empty_like(self.ids).scatter_(0, self.token_indices, self._positions())
        return self._batch(self.ids, positions, _SEGMENTS, self.token_indices)

    def _rows(self) -> Batch:
        bounds = accumulate(map(len, _SEQUENCES), initial=0)
        segments = tuple(Segment(start, end, -1) for start, end in pairwise(bounds))
        logit_indices = torch.arange(len(self.token_indices), device=self.ids.device)
        return self._batch(self.ids[self.token_indices], self._positions(), segments, logit_indices)

    def _positions(self) -> Tensor:
        return torch.cat([torch.arange(len(sequence)) for sequence in _SEQUENCES]).to(self.ids.device)

    def _batch(self, ids: Tensor, positions: Tensor, segments: tuple[Segment, ...], logit_indices: Tensor) -> Batch:
        zeros = torch.zeros_like(self.targets)
        return Batch(
            ids, positions, segments, self.targets, logit_indices, example_ids=zeros, sides=zeros, indices=zeros[:1]
        )
