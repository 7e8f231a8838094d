"""What becomes of an error in mid-run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_llm.errors import UserError, first_line
from lit_llm.objectives.base import PostTrainingModule
from lit_llm.strategies.failure import FailureWatch


@contextmanager
def guarded(module: PostTrainingModule, watch: FailureWatch) -> Iterator[None]:
    try:
        with _advising(module):
            yield
    except Exception as error:
        watch.fail(error)
        raise
    finally:
        watch.close()


@contextmanager
def _advising(module: PostTrainingModule) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        tokens = module.data.micro_batch_tokens or module.fitting_tokens
        advice = module.footprint().advice(max(tokens, module.data.prepared.largest("longest")))
        lines = "".join(f"\n  - {change}" for change in advice)
        raise UserError(f"out of memory ({first_line(error)[:200]}). To take less:{lines}") from error
