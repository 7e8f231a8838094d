"""Preference losses. Each gives one value a pair, or for KTO one a row.

`margin` [pairs] is the policy's log-ratio of chosen to rejected, less the reference's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_llm.batch import CHOSEN, REJECTED

_HIGHEST_LOG_PROB = -1e-7  # in fp32 a sure answer's rounds to 0, and its odds would be infinite


def sigmoid(margin: Tensor, beta: float, label_smoothing: float = 0.0) -> Tensor:
    """DPO itself. `label_smoothing` is the share of pairs that are taken to be labelled the wrong way round."""
    return -(1 - label_smoothing) * F.logsigmoid(beta * margin) - label_smoothing * F.logsigmoid(-beta * margin)


def hinge(margin: Tensor, beta: float) -> Tensor:
    return (1 - beta * margin).relu()


def ipo(margin: Tensor, beta: float) -> Tensor:
    """Takes the margin of log-probs per token."""
    return (margin - 1 / (2 * beta)).square()


def simpo(margin: Tensor, beta: float, target_margin: float = 0.0) -> Tensor:
    """Takes the margin of log-probs per token, with no reference."""
    return -F.logsigmoid(beta * margin - target_margin)


def orpo(margin: Tensor, beta: float, log_probs: Tensor, tokens: Tensor) -> Tensor:
    """ORPO's odds-ratio term, of `log_probs` and `tokens` [pairs, 2]. Its cross-entropy is a mean over tokens."""
    mean = (log_probs / tokens).clamp(max=_HIGHEST_LOG_PROB)
    log_odds = mean - torch.log(-mean.expm1())
    return -beta * F.logsigmoid(log_odds[:, CHOSEN] - log_odds[:, REJECTED])


def kto(log_ratio: Tensor, is_good: Tensor, baseline: Tensor, beta: float) -> Tensor:
    """`log_ratio` [rows] is an answer's log-prob under the policy, less that under the reference."""
    gain = torch.where(is_good, log_ratio - baseline, baseline - log_ratio)
    return torch.sigmoid(-beta * gain)


BY_NAME = {"sigmoid": sigmoid, "hinge": hinge, "ipo": ipo, "simpo": simpo, "orpo": orpo}  # the losses of pairs
PER_TOKEN = (ipo, simpo)
WITHOUT_REFERENCE = (simpo, orpo)
