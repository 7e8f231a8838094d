"""Private names of bitsandbytes."""

import logging


def silence_int8_cast_warning() -> None:
    """An int8 layer warns that it casts its input to float16. A filter works only on the private module's logger."""
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_other_message)


def _is_other_message(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in str(record.msg)
