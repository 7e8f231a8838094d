"""Cuts jsonargparse's errors, which list every type that a value failed to be, down to their cause."""

import dataclasses
import difflib
import inspect
import pkgutil
import re
from pathlib import Path

import lightning as L
import yaml

from lit_llm.data.source import Source

_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "dict": "a mapping"}


def shortened(message: str, arguments: list[str]) -> str:
    if message.startswith("Problems parsing config"):
        return _broken_yaml(arguments) or message
    if found := re.search(r"File does not exist: '(.*)'", message):
        return f"there is no config file {found[1]}"
    if found := re.search(r"Unexpected keys: \{'(.*?)'", message):
        return f'{_place(message, found)}: a source has no key "{found[1]}"{_hint(found[1], [*Source.__annotations__])}'
    if found := re.search(r"Missing required keys: \{'(.*?)'", message):
        return f"{_place(message, found)}: a source needs a {found[1]}"
    if found := re.search(r"arguments are required: (\w+)", message):
        return f"{_place(message, found, found[1])} is not set; give it in a --config, or as an option"
    if found := re.search(r"Expected a dot import path string: (.*)", message):
        return f'{_place(message, found)}: there is no class "{found[1]}"'
    if found := _unknown_option(message):
        return _unknown_setting(message, found)
    if found := re.search(r"Expected a typing.Literal\[(.*)\]\. Got value: (.*)", message):
        return f"{_place(message, found)} must be one of {found[1].replace(chr(39), '')}, not {found[2]}"
    if found := re.search(r"Expected a <class '(int|float|bool|str|dict)'>", message):
        value = re.search(r"(?:Given|Got) value: (.*)", message[found.start() :])
        shown = f", not {value[1][:80]}" if value and "token" not in value[1] else ""
        return f"{_place(message, found)} must be {_KINDS[found[1]]}{shown}"
    noise = r"\s*(- )?(Parser key|Does not validate|Subtypes|Errors|Given value|Problem with|Expected a <class 'None|$)"
    lines = [line.strip(" -") for line in message.splitlines() if not re.match(noise, line)]
    keys = ".".join(re.findall(r'Parser key "(.*?)":\n', message))
    return (f"{keys}: " if keys else "") + "\n".join(lines[:3] or [message])


def _unknown_option(message: str) -> re.Match[str] | None:
    # What a dict lacks to be a `datasets.Dataset` is beside the point.
    pattern = r"(?:(?:Option|option|key) '(?!path')(.*?)'(?: is not accepted)?|unrecognized arguments: ([^\s=]+))"
    return re.search(pattern, message) if re.search(r"not accept|unrecognized", message) else None


def _unknown_setting(message: str, found: re.Match[str]) -> str:
    name = (found[1] or found[2]).removeprefix("--")
    classes = re.findall(r"class_path '(.*?)'", message[: found.start()])
    if classes[-1:] == ["lit_llm.Tuning"]:
        return f"model.tuning.{name} needs a tuning first, as in --model.tuning LoRA"
    if classes:
        name, known = name.partition(".")[0], _settings_of(pkgutil.resolve_name(classes[-1]))
    else:
        known = ["model", "data", "trainer", "validation", "checkpoint", "export", "seed_everything", "ckpt_path"]
        known += [f"trainer.{setting}" for setting in _settings_of(L.Trainer)]
    return f"there is no setting {_place(message, found, name)}{_hint(name, known) or '; --help lists them'}"


def _settings_of(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    return [name for constructor in constructors for name in inspect.signature(constructor).parameters]


def _place(message: str, found: re.Match[str], *last: str) -> str:
    """The dotted key that the `found` line is about."""
    return ".".join([*re.findall(r'Parser key "(.*?)"', message[: found.start()]), *last])


def _hint(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""


def _broken_yaml(arguments: list[str]) -> str | None:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before in ("-c", "--config") or argument.startswith("--config="):
            path = Path(argument.removeprefix("--config="))
            try:
                yaml.safe_load(path.read_bytes())
            except yaml.MarkedYAMLError as error:
                line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
                return f"{path}{line}: this is not valid YAML: {error.problem}"
    return None
