"""How a user names rows to train on."""

from typing import Required, TypedDict

from datasets import Dataset


# A TypedDict, because jsonargparse reads a bare path as a config file where it expects a dataclass.
class Source(TypedDict, total=False):
    """Rows, and how to read and select them.

    Attributes:
        path: A file, glob or folder, a hub data set, a shipped sample (`sample:chats`), or a `datasets.Dataset`.
        name: What to call the source in reports and TensorBoard. By default, its path.
        subset: The hub data set's configuration, or the workbook's sheet.
        split: The split to read, for a hub data set or a folder that has several.
        revision: The hub data set's branch, tag or commit.
        token: A hub access token. It is never saved or shown.
        encoding: The files' text encoding, where it should not be guessed.
        delimiter: What separates the cells of a table, or the documents of a plain text file.
        format: What the rows mean. By default this is detected.
        columns: Maps the format's column names to the rows' own, as in `{completion: answer}`.
        roles: Maps the rows' role names to ours, as in `{bot: assistant}`.
        exclude_if: A column; rows where it is true are left out.
        sample: How many rows to draw, after `exclude_if`.
        seed: The seed of `sample`. By default, the run's.
        weight: How often each row occurs in an epoch. It may be a fraction.
        skip_bad_rows: Count broken rows as dropped, where they would otherwise stop the run.
    """

    path: Required[str | Dataset]
    name: str
    subset: str
    split: str
    revision: str
    token: str
    encoding: str
    delimiter: str
    format: str
    columns: dict[str, str]
    roles: dict[str, str]
    exclude_if: str
    sample: int
    seed: int
    weight: float
    skip_bad_rows: bool
