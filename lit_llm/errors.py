"""The errors that a user can mend. The command line prints them without a traceback."""


class UserError(ValueError):
    """Says what is wrong, where, and what to do about it."""


class RowError(UserError):
    """One row cannot be used. Whoever knows the row's file and line puts them before the message."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """A GPU's allocator raises an error of its own class. The CPU's, cuBLAS and NCCL raise a RuntimeError."""
    signs = ("out of memory", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def raise_if_out_of_memory(error: Exception) -> None:
    """For code that falls back to a slower path after any other error. That path would need more memory still."""
    if is_out_of_memory(error):
        raise error


class Interrupted(Exception):
    """A signal has ended the run in good order, after `step`."""

    def __init__(self, step: int, signal: int, wants_requeue: bool = False) -> None:
        super().__init__(step, signal, wants_requeue)
        self.step = step
        self.signal = signal
        self.wants_requeue = wants_requeue
