"""Which weights move."""

from lit_llm.tuning.base import Full, Tuning
from lit_llm.tuning.lora import LoRA

__all__ = ["Full", "LoRA", "Tuning"]
