"""The parts of benchmark.py and studies.py, whose docstrings give the method."""
