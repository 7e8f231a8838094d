"""Measures how far a model's logits are from the trained model's, and how much of that rounding explains."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm import terminal
from lit_llm.model.dropout import in_eval_mode
from lit_llm.model.layers import move_buffers, streamed

# The largest `Difference.error` that rounding to each format explains. docs/export.md has measured values.
LIMITS = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.2, "int8": 0.25, "int4": 0.5}

_TEXT = "The river rose for three days. On the fourth, 27 boats left the harbour, and nobody asked why."
_MOST_ADDED_TOKENS = 16


@dataclass(frozen=True)
class Difference:
    """Between two models' predictions, as means over all positions of the rows.

    Attributes:
        error: The largest change of any logit, over the largest logit. Unlike a mean, it shows one wrong token.
        divergence: KL divergence from the trained model, in nats.
        agreement: How often the likeliest next token is the same.
    """

    rows: int
    tokens: int
    error: float
    divergence: float
    agreement: float

    def __str__(self) -> str:
        size = f"on {terminal.counted(self.rows, 'row')} ({terminal.counted(self.tokens, 'token')})"
        if not math.isfinite(self.error):
            return f"{size}, its logits are not finite"
        return (
            f"{size}, logits differ by {self.error:.1e} of their size, the KL divergence is {self.divergence:.1e}, "
            f"and the likeliest token is the same at {self.agreement:.1%} of positions"
        )


class ReferenceLogits:
    """What the trained model predicts for a few rows. All compared models compute on `device`."""

    def __init__(self, model: PreTrainedModel, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        self.device = device
        # Data can hold ids that stand for features, and a tokenizer ids that the model has no row for.
        vocabulary = model.get_input_embeddings().weight.shape[0]
        rows = [[token for token in row if 0 <= token < vocabulary] for row in rows]
        self.rows = [row for row in rows if row]
        self.logits = _logits(model, self.rows, device)
        self.precision = precision_of(model)
        if device.type == "cuda" and torch.get_float32_matmul_precision() != "highest":
            self.precision = self.coarsest("float16")  # TF32 has as many digits

    def difference(self, model: PreTrainedModel) -> Difference:
        expected = self.logits
        found = _logits(model, self.rows, self.device)
        if found.shape != expected.shape:
            raise ValueError(f"it predicts {found.shape[-1]:,} tokens, and the trained model {expected.shape[-1]:,}")
        # Some models rule a token out with an infinite logit, or with the lowest number that there is.
        possible = ~(expected <= torch.finfo(torch.float16).min).all(0)
        expected = expected[:, possible]
        found = found[:, possible]
        log_p = expected.log_softmax(-1)
        return Difference(
            rows=len(self.rows),
            tokens=len(expected),
            error=((found - expected).abs().amax(-1).mean() / expected.abs().amax(-1).mean()).item(),
            divergence=(log_p.exp() * (log_p - found.log_softmax(-1))).sum(-1).mean().clamp(min=0).item(),
            agreement=(expected.argmax(-1) == found.argmax(-1)).float().mean().item(),
        )

    def coarsest(self, precision: str) -> str:
        """The format that sets the limit, when a model in `precision` is compared with this one."""
        return max(self.precision, precision, key=LIMITS.__getitem__)


def precision_of(model: PreTrainedModel) -> str:
    """The coarsest float format of the weights of `model`."""
    names = {str(weight.dtype).removeprefix("torch.") for weight in model.parameters()} & {"float16", "bfloat16"}
    return max(names, key=LIMITS.__getitem__, default="float32")


def probe_rows(tokenizer: PreTrainedTokenizerBase, own: Sequence[Sequence[int]], added: list[str]) -> list[list[int]]:
    """The run's `own` rows or else a fixed text, and a row of the tokens that were `added`, which data may lack."""
    text = tokenizer(_TEXT)["input_ids"]
    rows = [list(row) for row in own] or [text]
    return [*rows, text[:4] + tokenizer.convert_tokens_to_ids(added[-_MOST_ADDED_TOKENS:])] if added else rows


@torch.no_grad()
def _logits(model: PreTrainedModel, rows: list[list[int]], device: torch.device) -> Tensor:
    """[tokens, vocabulary], in fp32 on the CPU."""
    # fp32 master weights beside a bf16 base run only under autocast, as they did in training.
    is_mixed = {torch.float32, torch.bfloat16} <= {weight.dtype for weight in model.parameters()}
    with (
        in_eval_mode(model),
        _computing_on(device, model),
        torch.autocast(model.device.type, torch.bfloat16, enabled=is_mixed),
    ):
        outputs = (model(input_ids=torch.tensor([row], device=model.device), use_cache=False) for row in rows)
        return torch.cat([output.logits[0].to("cpu", torch.float32) for output in outputs])


@contextmanager
def _computing_on(device: torch.device, model: PreTrainedModel) -> Iterator[None]:
    """Context in which a model on the CPU is copied to `device` a layer at a time, so that any size fits."""

    def move(weight: nn.Parameter, device: torch.device) -> None:
        weight.data = weight.data.to(device)

    origin = model.device
    with ExitStack() as stack:
        is_quantized = any(type(weight) is not nn.Parameter for weight in model.parameters())
        if origin != device and is_quantized:
            terminal.note("The check runs a quantised model on the CPU, as it cannot move one to the GPU in layers")
        elif origin != device:
            stack.callback(move_buffers, model, origin)
            stack.enter_context(streamed(model, device, move))
        yield
