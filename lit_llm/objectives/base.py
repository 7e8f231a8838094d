"""The base class of every objective."""

from lit_llm.training.module import PostTrainingModule

__all__ = ["PostTrainingModule"]
