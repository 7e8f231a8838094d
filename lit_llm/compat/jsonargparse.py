"""Private names of jsonargparse."""

from argparse import ArgumentParser
from typing import Union, get_args, get_origin


def prefer_int(parser: ArgumentParser) -> None:
    """Keep `1` a whole number in the options that take both kinds: to Lightning, 1 is one batch and 1.0 is all.

    jsonargparse tries a union's types in order. `typing` caches `Optional[Union[int, float]]` without regard to that
    order, so whichever library is imported first would decide it.
    """
    for action in parser._actions:
        hint = getattr(action, "_typehint", None)
        if get_origin(hint) is Union and {int, float} <= set(get_args(hint)):
            action._typehint = Union[(int, *get_args(hint))]  # type: ignore[attr-defined]
