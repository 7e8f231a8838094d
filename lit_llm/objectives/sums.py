"""What an objective's `measure` returns."""

from lit_llm.training.loss_normalization import Sums

__all__ = ["Sums"]
