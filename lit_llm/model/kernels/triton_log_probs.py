"""The log-probs of a chunk of logits and their gradient, in one Triton kernel that makes no copy in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192  # logits that a program holds at a time
_WARPS = 16


def log_probs_in_place(
    output: Tensor, targets: Tensor, scale: float, cap: float | None, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs, and whether each is the likeliest token, from the head's `output` [chunk, vocabulary].

    With `with_gradient`, `output` is overwritten with the log-probs' gradient by it.
    """
    tokens, vocabulary = output.shape
    log_probs = torch.empty_like(targets, dtype=torch.float32)
    likeliest = torch.empty_like(targets)
    with torch.cuda.device_of(output):  # Triton launches on the current device
        _score_row[(tokens,)](
            output,
            targets.contiguous(),
            log_probs,
            likeliest,
            vocabulary,
            SCALE=scale,
            CAP=cap,
            WITH_GRADIENT=with_gradient,
            BLOCK=min(_BLOCK, triton.next_power_of_2(vocabulary)),
            num_warps=_WARPS,
        )
    return log_probs, likeliest == targets


@triton.jit
def _logits(output: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    logits = output.to(tl.float32) * SCALE
    if CAP is not None:
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)  # tanh
    return logits


@triton.jit
def _score_row(
    outputs: tl.tensor,
    targets: tl.tensor,
    log_probs: tl.tensor,
    likeliest_tokens: tl.tensor,
    vocabulary: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    output = outputs + row * vocabulary
    target = tl.load(targets + row)
    target_logit = _logits(tl.load(output + target), SCALE, CAP)

    # An online softmax: `total` is the sum of exp(logit - highest) so far.
    highest = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    likeliest = tl.zeros([], tl.int32)
    for start in range(0, vocabulary, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        exists = tokens < vocabulary
        logits = _logits(tl.load(output + tokens, mask=exists, other=0), SCALE, CAP)
        logits = tl.where(exists, logits, float("-inf"))
        block_highest, place = tl.max(logits, 0, return_indices=True)
        likeliest = tl.where(block_highest > highest, start + place, likeliest)
        new_highest = tl.maximum(highest, block_highest)
        total = total * tl.exp(highest - new_highest) + tl.sum(tl.exp(logits - new_highest))
        highest = new_highest
    tl.store(log_probs + row, target_logit - highest - tl.log(total))
    tl.store(likeliest_tokens + row, likeliest)

    if WITH_GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit
        for start in range(0, vocabulary, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            exists = tokens < vocabulary
            logits = _logits(tl.load(output + tokens, mask=exists, other=0), SCALE, CAP)
            probabilities = tl.exp(logits - highest) * (1 / total)
            gradient = (tl.where(tokens == target, 1.0, 0.0) - probabilities) * SCALE
            if CAP is not None:
                gradient *= 1 - (logits / CAP) * (logits / CAP)
            tl.store(output + tokens, gradient, mask=exists)
