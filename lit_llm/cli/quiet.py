"""Silences what libraries say in a correct run. Their real warnings still show."""

import logging
import warnings

import datasets
import transformers

from lit_llm import terminal

_HARMLESS = (
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's use of a torch class that is deprecated
    r"Total length of `list` across ranks is zero",  # a run with no validation rows
    r"The number of training batches .* is smaller than the logging interval",  # the last step is always logged
)


def quiet_libraries() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # What matters in its loading report and its remarks on long sequences, we say ourselves.
    transformers.logging.set_verbosity_error()
    # Downloads keep their bars in a terminal; the bars for loading and writing weights go.
    transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    if not terminal.err.is_terminal:
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    for message in _HARMLESS:
        warnings.filterwarnings("ignore", message)
