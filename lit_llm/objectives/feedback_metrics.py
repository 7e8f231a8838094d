"""KTO's metrics, which are means over the rows of one label. As elsewhere, chosen is good and rejected is bad."""

import torch
from torch import Tensor

_SIDES = ("chosen", "rejected")
_TIE = 1e-3  # a smaller log-ratio is rounding, as before the first step, and counts as half right


def sums_by_label(is_good: Tensor, log_ratios: Tensor, log_probs: Tensor, beta: float) -> dict[str, Tensor]:
    """[rows] each, and 0 for the rows of the other label."""
    is_right = torch.where(is_good, log_ratios > 0, log_ratios < 0)
    values = {
        "rows": torch.ones_like(log_ratios),
        "right": torch.where(log_ratios.abs() < _TIE, 0.5, is_right.float()),
        "reward": beta * log_ratios,
        "log_prob": log_probs,
    }
    has_side = dict(zip(_SIDES, (is_good, ~is_good), strict=True))
    return {f"{name}_{side}": value * has_side[side] for name, value in values.items() for side in _SIDES}


def means_by_label(means: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the means of those over all rows. What is about a label that no row has is left out."""
    metrics = {"loss": means["loss"]} | {name: mean for name, mean in means.items() if not name.endswith(_SIDES)}
    shares = {side: means[f"rows_{side}"] for side in _SIDES if means[f"rows_{side}"] > 0}
    for side, share in shares.items():
        metrics[f"reward_{side}"] = means[f"reward_{side}"] / share
        metrics[f"log_prob_{side}"] = means[f"log_prob_{side}"] / share
    metrics["reward_accuracy"] = torch.stack([means[f"right_{side}"] / share for side, share in shares.items()]).mean()
    if len(shares) == len(_SIDES):
        metrics["reward_margin"] = metrics["reward_chosen"] - metrics["reward_rejected"]
    if "chosen" not in shares:
        del metrics["token_accuracy"]
    return metrics
