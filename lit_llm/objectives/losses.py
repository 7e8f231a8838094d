"""Preference losses. Each gives one value a pair.

`margin` [pairs] is the policy's log-ratio of chosen to rejected, less the reference's.
"""

import torch.nn.functional as F
from torch import Tensor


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


BY_NAME = {"sigmoid": sigmoid, "hinge": hinge, "ipo": ipo, "simpo": simpo}
PER_TOKEN = (ipo, simpo)
