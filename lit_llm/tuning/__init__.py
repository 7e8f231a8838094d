"""Which weights train: all of them, LoRA adapters, or a rotating subset."""

from lit_llm.tuning.base import Full, Tuning
from lit_llm.tuning.lora import LoRA
from lit_llm.tuning.rotation import Rotation

__all__ = ["Full", "LoRA", "Rotation", "Tuning"]
