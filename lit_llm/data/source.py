"""How a user names rows to train on."""

import math
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Required, TypeAlias, TypedDict, cast, get_type_hints

import yaml
from datasets import Dataset, DatasetDict

from lit_llm.errors import UserError, require

DataFiles: TypeAlias = str | list[str] | dict[str, str | list[str]]
# The settings that name a column of true and false, each with the value that keeps a row.
CONDITIONS = {"exclude_if": False, "include_if": True}


# A TypedDict, because jsonargparse reads a bare path as a config file where it expects a dataclass.
class Source(TypedDict, total=False):
    """Rows, and how to read and select them.

    Attributes:
        path: A file, glob or folder, a hub data set, a shipped sample (`sample:chats`), or a `datasets.Dataset`.
        name: What to call the source in reports and TensorBoard. By default, its path.
        subset: The hub data set's configuration, or the workbook's sheet.
        split: The split to read, for a hub data set or a folder that has several.
        data_files: Which files of a hub data set or a folder to read: a name or glob, a list, or these by split.
        revision: The hub data set's branch, tag or commit.
        token: A hub access token. It is never saved or shown.
        encoding: The files' text encoding, where it should not be guessed.
        delimiter: What separates the cells of a table, or the documents of a plain text file.
        format: What the rows mean. By default this is detected.
        columns: Maps the format's column names to the rows' own, as in `{completion: answer}`. A value may be a
            template over them, as in `{prompt: "{Subject}: {Message}"}`.
        roles: Maps the rows' role names to ours, as in `{bot: assistant}`.
        exclude_if: A column; rows where it is true are left out.
        include_if: A column; only rows where it is true are kept.
        min_score_gap: Leave out pairs whose chosen side's score is less than this above the rejected side's.
        sample: How many rows to draw, after `exclude_if` and `include_if`.
        seed: The seed of `sample`. By default, the run's.
        weight: How often each row occurs in an epoch. It may be a fraction.
        skip_bad_rows: Count broken rows as dropped, where they would otherwise stop the run.
        text_only: Train on the text of rows that need images, audio or video, where they would otherwise be refused.
        keep_undesirable: Learn the answers of rows whose `label` is false, which are otherwise dropped.
        keep_empty_prompts: Learn the answers of rows whose prompt is empty, which are otherwise dropped.
    """

    path: Required[str | Dataset]
    name: str
    subset: str
    split: str
    data_files: DataFiles
    revision: str
    token: str
    encoding: str
    delimiter: str
    format: str
    columns: dict[str, str]
    roles: dict[str, str]
    exclude_if: str
    include_if: str
    min_score_gap: float
    sample: int
    seed: int
    weight: float
    skip_bad_rows: bool
    text_only: bool
    keep_undesirable: bool
    keep_empty_prompts: bool


# `Path` comes after the others, because jsonargparse saves anything as the text of one, a source's token included.
Sources: TypeAlias = str | Source | list[str | Source | Path | Dataset] | Path | Dataset

_WRITTEN_OUT = re.compile(r"\[.*\]|\{.*\}|[\[{].*: .*", re.DOTALL)
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict[str, str]: "a mapping of names to names; put a template in quotes",
    DataFiles: "a file's name or a glob, a list of these, or a mapping of splits to these",
}


def listed(sources: Sources | None, setting: str) -> list[Source]:
    """The value of `setting` as a list of checked sources."""
    # `Path.exists` would raise on text that is longer than a file's name may be.
    if isinstance(sources, str) and _WRITTEN_OUT.fullmatch(sources) and not os.path.exists(sources):  # noqa: PTH110
        # The command line passes a list on as text if something in it is wrong, so parse it to report that error.
        try:
            sources = yaml.safe_load(sources)
        except yaml.YAMLError:
            # Text with no keys may be a glob. Text with keys is not repeated, since it may hold a token.
            require(": " not in sources, f"{setting} is not valid YAML; write it as in '[a.csv, {{path: b.csv}}]'")
    given: Sequence[Any] = [] if sources is None else sources if isinstance(sources, list | tuple) else [sources]
    return [_checked(one, setting) for one in given]


def patterns_by_split(data_files: DataFiles) -> dict[str, list[str]]:
    by_split = data_files if isinstance(data_files, dict) else {"train": data_files}
    return {split: [names] if isinstance(names, str) else names for split, names in by_split.items()}


def tag_of(name: str) -> str:
    """A source's name as it may stand in a metric's name."""
    return re.sub(r"[^\w.-]+", "_", name).strip("_")


def _checked(given: Any, setting: str) -> Source:
    is_source = isinstance(given, dict) and not isinstance(given, DatasetDict)
    source = {key: value for key, value in given.items() if value is not None} if is_source else {"path": given}
    for key in source.keys() - Source.__annotations__:
        close = get_close_matches(str(key), Source.__annotations__, n=1)
        hint = f"did you mean {close[0]}?" if close else f"its keys are {', '.join(Source.__annotations__)}"
        raise UserError(f'{setting}: a source has no key "{key}"; {hint}')
    require("path" in source, f"{setting}: a source needs a path")
    if isinstance(source["path"], os.PathLike):
        source["path"] = os.fspath(source["path"])
    require(
        isinstance(source["path"], str | Dataset | DatasetDict),
        f"{setting}: a source is a path, a hub name or a datasets.Dataset, not a {type(source['path']).__name__}",
    )
    for key, kind in get_type_hints(Source).items():
        if key != "path" and key in source:
            require(_is_a(kind, source[key]), f"{setting}: a source's {key} must be {_KINDS[kind]}")
    require(0 < source.get("weight", 1) < math.inf, f"{setting}: weight must be above 0")
    require(source.get("sample", 1) >= 1, f"{setting}: sample is a number of rows, at least 1")
    require("seed" not in source or "sample" in source, f"{setting}: a source's seed is for its sample, which is unset")
    require("weight" not in source or setting == "sources", f"{setting}: each row counts once, so weight cannot apply")
    return cast(Source, source)


def _is_a(kind: Any, value: Any) -> bool:
    if kind == DataFiles:
        groups = list(value.values()) if isinstance(value, dict) else [value]
        lists = [group if isinstance(group, list) else [group] for group in groups]
        return bool(lists) and all(names and all(name and isinstance(name, str) for name in names) for names in lists)
    if kind == dict[str, str]:
        return isinstance(value, dict) and all(isinstance(name, str) for pair in value.items() for name in pair)
    return isinstance(value, int | float if kind is float else kind) and isinstance(value, bool) == (kind is bool)
