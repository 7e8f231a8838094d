"""Finds the faults in a `--config` file that jsonargparse lets through, or does not place."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from lit_llm import terminal
from lit_llm.cli.groups import GROUPS, not_a_group
from lit_llm.errors import UserError

# jsonargparse's choice: the other refuses some files that it takes.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def require_nothing_lost(arguments: list[str]) -> None:
    """Warn of a key that is given twice, and refuse a plain value for a group. Either wipes settings out."""
    for path in _files(arguments):
        try:
            root = yaml.compose(path.read_bytes(), _LOADER)
        except yaml.YAMLError:
            continue  # parsing fails too, and `syntax_fault` then says why
        if isinstance(root, yaml.MappingNode):
            for key, fault in _repeats(root, set()):
                terminal.warn(f"{path}, line {key.start_mark.line + 1}: {fault}")
            for key, fault in _plain_groups(root):
                raise UserError(f"{path}, line {key.start_mark.line + 1}: {fault}")


def syntax_fault(arguments: list[str]) -> str | None:
    for path in _files(arguments):
        try:
            if not isinstance(yaml.load(path.read_bytes(), _LOADER), dict):
                return f"{path} holds no settings; `lit-llm recipes quickstart` prints an example"
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            return f"{path}{line}: this is not valid YAML: {error.problem}"
        except yaml.YAMLError:
            return f"{path} is not valid YAML: it holds a character that is not text"
    return None


def names_model_and_data(arguments: list[str], trains: bool) -> bool:
    """Whether the flags and configs give both. A pipe can be read only once, so it is trusted to."""
    if any(Path(name).is_fifo() for name in _configs(arguments) if os.path.exists(name)):  # noqa: PTH110
        return True
    text = "\n".join([*arguments, *(path.read_text("utf-8", errors="replace") for path in _files(arguments))])
    # A group may also be a file of its own, as in `--data data.yaml`.
    in_file = r"[ =:\n]+\S+\.(?:ya?ml|json)\b"
    needed = {"model": "pretrained", "data": r"\bsources" if trains else "sources"}  # to score, val_sources will do
    return all(re.search(rf"{key}\b|(?:^|--){group}{in_file}", text, re.MULTILINE) for group, key in needed.items())


def _configs(arguments: list[str]) -> Iterator[str]:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name = argument.removeprefix("--config=")
        if before in ("-c", "--config") or name != argument:
            yield name


def _files(arguments: list[str]) -> Iterator[Path]:
    """Not pipes, which can be read only once, nor configs that are written out in the argument."""
    # `Path.is_file` would raise on text that is longer than a file's name may be.
    return (Path(name) for name in _configs(arguments) if os.path.isfile(name))  # noqa: PTH113


def _plain_groups(root: yaml.MappingNode) -> Iterator[tuple[yaml.Node, str]]:
    for key, value in root.value:
        is_group = isinstance(key, yaml.ScalarNode) and key.value in GROUPS
        if is_group and not value.tag.endswith((":map", ":str")):  # text names a file that holds the group
            yield key, not_a_group(key.value)


def _repeats(node: yaml.Node, visited: set[yaml.Node]) -> Iterator[tuple[yaml.Node, str]]:
    if isinstance(node, yaml.ScalarNode) or node in visited:  # an alias leads to a node a second time
        return
    visited.add(node)
    lines: dict[str, int] = {}
    for entry in node.value:
        key, value = entry if isinstance(node, yaml.MappingNode) else (None, entry)
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                yield key, f"{key.value} is given twice, first on line {lines[key.value]}; only the later one counts"
            lines[key.value] = key.start_mark.line + 1
        yield from _repeats(value, visited)
