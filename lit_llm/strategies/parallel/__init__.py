"""Tensor, expert, context and pipeline parallelism, applied to a transformers model from outside."""
