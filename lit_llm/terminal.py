"""Terminal output: results on standard output, messages and progress on standard error."""

import os
import re
from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from lit_llm.secrets import scrub_text

# Users' text passes through here, so nothing in it may be read as markup.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """`text` with its control characters escaped."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_rank() -> bool:
    """Whether this is global rank 0. It reads the environment, so it works before there is a Trainer."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK"))


def note(text: str) -> None:
    """Tell the user of a choice that was made for them."""
    if is_first_rank():
        err.print(visible(scrub_text(text)), style="dim")


def warn(text: str) -> None:
    """Tell the user of something that may spoil the result."""
    if is_first_rank():
        err.print(f"Warning: {visible(scrub_text(text))}", style="yellow")


def fail(text: str) -> None:
    err.print(f"Error: {visible(scrub_text(text))}", style="red")


def progress(in_percent: bool = False) -> Progress:
    """A progress bar for work before training. The bar is removed when the work is done."""
    amount = TaskProgressColumn() if in_percent else MofNCompleteColumn()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), amount, TimeRemainingColumn()
    # Without a refreshing thread, it is safe to fork while the bar shows.
    shown = err.is_terminal and is_first_rank()
    return Progress(*columns, console=err, transient=True, auto_refresh=False, disable=not shown)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short where there are many."""
    shown = [str(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def abridged(number: float) -> str:
    """134515008 as `134.5M`."""
    for unit, size in (("B", 1e9), ("M", 1e6)):
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return f"{number:,.0f}"
