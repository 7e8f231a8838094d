"""Judging a model by its answers: metrics, the comparison of runs with their base, and its report."""
