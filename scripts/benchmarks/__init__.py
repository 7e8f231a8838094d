"""The parts of benchmark.py, whose docstring gives the method."""
