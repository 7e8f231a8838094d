"""Translates Axolotl's configs into ours. Nothing here imports Axolotl or torch."""

from lit_llm.axolotl.convert import convert_file

__all__ = ["convert_file"]
