"""Private names of Ray Train."""


def worker_error(failure: Exception) -> Exception:
    """The error that a worker's own code raised. Ray wraps it with its traceback, and shows it only as text."""
    from ray.train.v2._internal.exceptions import UserExceptionWithTraceback

    return failure._base_exc if isinstance(failure, UserExceptionWithTraceback) else failure  # type: ignore[return-value]
