"""The private names of other libraries that lit-llm needs, and its own old names.

Each private name is used in one function, whose docstring gives the reason. A test in `tests/compat` fails when the
library changes that name.
"""
