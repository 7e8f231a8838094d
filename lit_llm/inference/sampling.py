"""The settings of decoding. This module imports torch late, so `lit-llm generate --help` is quick."""

import math
from dataclasses import dataclass
from typing import Any

from lit_llm.errors import require


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. Sampling uses torch's global generator.

    Attributes:
        temperature: Divides the logits. With 0, decoding is greedy.
        top_p: Sample from the likeliest tokens that together have this probability.
        top_k: Sample from this many of the likeliest tokens.
        min_p: Sample from the tokens that have at least this share of the likeliest one's probability.
        repetition_penalty: Above 1, tokens that have occurred are less likely. By default, the model's own.
    """

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"temperature must be 0 or more, not {self.temperature}")
        for name in ("top_p", "min_p"):
            value = getattr(self, name)
            require(value is None or 0 < value <= 1, f"{name} must be above 0 and at most 1, not {value}")
        require(self.top_k is None or self.top_k > 0, f"top_k must be at least 1, not {self.top_k}")
        penalty = self.repetition_penalty
        require(penalty is None or 0 < penalty < math.inf, f"repetition_penalty must be above 0, not {penalty}")
        for name in ("top_p", "top_k", "min_p"):
            require(self.temperature or getattr(self, name) is None, f"{name} needs a temperature above 0")

    def generate_kwargs(self) -> dict[str, Any]:
        """Arguments of `generate`. A filter that is not set is off, whatever the model's generation config says."""
        settings: dict[str, Any] = {"do_sample": self.temperature > 0}
        if self.temperature:
            filters = {"top_p": self.top_p or 1.0, "top_k": self.top_k or 0, "min_p": self.min_p or 0.0}
            settings |= {"temperature": float(self.temperature), **filters}
        if self.repetition_penalty:
            settings["repetition_penalty"] = float(self.repetition_penalty)
        return settings


@dataclass(frozen=True)
class Decoding:
    """How answers are generated. `batch_size` is the most prompts that are answered at once."""

    max_new_tokens: int
    sampling: Sampling = Sampling()
    batch_size: int = 32
    seed: int | None = None

    def seed_sampling(self) -> None:
        import torch

        if self.seed is not None:
            torch.manual_seed(self.seed % 2**64)
        elif self.sampling.temperature:
            torch.seed()
