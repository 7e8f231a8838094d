"""Kernels for tree attention, and fused kernels for norms, MLPs and RoPE."""
