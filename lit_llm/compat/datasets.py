"""The private names of `datasets` that we use."""

from datasets import Dataset


def history_hash(dataset: Dataset) -> str:
    """A hash of how the data set was loaded and transformed. Nothing public tells two views of one file apart."""
    return dataset._fingerprint
