import pytest

from lit_llm import UserError
from lit_llm.compat.ray import worker_error


@pytest.mark.slow
def test_a_worker_s_own_error_is_unwrapped():
    from ray.train.v2._internal.exceptions import UserExceptionWithTraceback

    error = UserError("a bad row")

    assert worker_error(UserExceptionWithTraceback(error, "its traceback")) is error
    assert worker_error(error) is error
