"""Cuts jsonargparse's errors, which list every type that a value failed to be, down to their cause."""

import ast
import dataclasses
import difflib
import inspect
import pkgutil
import re

import lit_llm
from lit_llm.cli.config_files import syntax_fault
from lit_llm.cli.groups import GROUPS
from lit_llm.data.source import listed
from lit_llm.errors import UserError

_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "dict": "a mapping, as in {key: value}",
    "list": "a list, as in [a, b]",
    "tuple": "a list, as in [a, b]",
}
_EXPECTED = re.compile(rf"Expected (?:a )?(?:<class '({'|'.join(_KINDS)})'>|typing\.Literal\[(.*?)\])")


def shortened(message: str, arguments: list[str]) -> str:
    if message.startswith(("Problems parsing config", "Unexpected config")):
        return syntax_fault(arguments) or "a --config is not a YAML mapping of settings"
    if found := re.search(r"(?:File does not exist|Path is not a file): '(.*)'", message):
        return f"there is no config file {found[1]}"
    if fault := _fault_in_a_source(message):
        return fault
    if found := re.search(r"No module named '.*?'", message):
        return f"{_place(message, found)}: {found[0]}; install it, or put its folder on PYTHONPATH"
    if found := re.search(r"arguments are required: (\w+)", message):
        return f"{_place(message, found, found[1])} is not set; give it in a --config, or as an option"
    if found := re.search(r"(?:Expected a dot import path string|Unexpected import path format): (.*)", message):
        return _unknown_class(message, found)
    if found := re.search(r"argument of type 'NoneType' is not iterable", message):
        return f"{_place(message, found, 'class_path')} is empty; name a class, or remove the line"
    if found := re.search(r"unrecognized arguments: ([^\s-]\S*)", message):
        return f"{found[1]} follows no option; write several values as '[a, b]', and put a glob in quotes"
    if found := re.search(r"(?:Option|option|key) '(.*?)'|unrecognized arguments: ([^\s=]+)", message):
        return _unknown_setting(message, found)
    if found := _EXPECTED.search(message):
        return _wrong_type(message, found)
    noise = r"\s*(- )?(Parser key|Does not validate|Subtypes|Errors|Given value|Problem with|Expected a (<|path)|$)"
    lines = [line.strip(" -") for line in message.splitlines() if not re.match(noise, line)]
    keys = ".".join(re.findall(r'Parser key "(.*?)":\n', message))
    return (f"{keys}: " if keys else "") + "\n".join(lines[:3] or [message])


def _fault_in_a_source(message: str) -> str | None:
    """The data's own check names the key at fault, and shows no value, which may be a token."""
    found = re.search(r'Parser key "(\w*sources)":.*?Given value: ([^\n]*)', message, re.DOTALL)
    if not found:
        return None
    try:
        listed([ast.literal_eval(found[2])], found[1])
    except UserError as error:
        return f"data.{error}"
    except (ValueError, SyntaxError):
        pass
    return f"data.{found[1]} must be a path, a source as in {{path: a.csv}}, or a list of these"


def _unknown_class(message: str, found: re.Match[str]) -> str:
    place, name = _place(message, found), found[1]
    if "Options'>" in message[: found.start()].rpartition("Subtypes:")[2]:
        example = f", as in --{place}.name {name}" if place.endswith(("optimizer", "schedule")) else ""
        return f"{place} is a group of settings{example}"
    if name.upper().startswith("ORPO"):  # the nearest name, DPOModule, would train by another loss
        return f'{place}: there is no class "{name}"; ORPO is --model DPOModule --model.loss orpo'
    return f'{place}: there is no class "{name}"{_hint(name, [one for one in lit_llm.__all__ if one != name])}'


def _unknown_setting(message: str, found: re.Match[str]) -> str:
    name = (found[1] or found[2]).removeprefix("--")
    classes = re.findall(r"class_path '(.*?)'", message[: found.start()])
    if name == "class_path":
        return f"{_place(message, found)}: beside class_path, the settings go under init_args"
    if classes[-1:] == ["lit_llm.Tuning"]:
        return f"model.tuning.{name} needs a tuning first, as in --model.tuning LoRA"
    if classes:
        name, known = name.partition(".")[0], _settings_of(pkgutil.resolve_name(classes[-1]))
        return f"there is no setting {_place(message, found, name)}{_hint(name, known) or '; --help-all lists them'}"
    if group := re.search(r"Group '(.*?)'", message):
        name = f"{group[1]}.{name}"
    first, _, rest = name.partition(".")
    if first in GROUPS:
        hint = _hint(rest, _settings_of(GROUPS[first]))
    else:
        known = ["model", "data", "seed_everything", "ckpt_path", *GROUPS]
        hint = "" if first in known else _hint(first, known)
        name = first if hint else name
    return f"there is no setting {name}{hint or '; --help-all lists them'}"


def _wrong_type(message: str, found: re.Match[str]) -> str:
    types, *given = re.split(r"(?:Given|Got) value: (.*)", message[found.start() :], maxsplit=1)
    place = _place(message, found)
    kinds = [_KINDS.get(kind) or "one of " + choices.replace("'", "") for kind, choices in _EXPECTED.findall(types)]
    if place == "trainer.precision":  # Lightning's own list is mostly of aliases
        kinds = ["a precision such as 32-true, bf16-mixed or 16-mixed"]
    shown = f", not {given[0][:80]}" if given and "token" not in given[0] else ""
    return f"{place} must be {', or '.join(dict.fromkeys(kinds))}{shown}"


def _settings_of(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    return [name for constructor in constructors for name in inspect.signature(constructor).parameters]


def _place(message: str, found: re.Match[str], *last: str) -> str:
    """The dotted key that the `found` line is about."""
    return ".".join([*re.findall(r'Parser key "(.*?)"', message[: found.start()]), *last])


def _hint(name: str, known: list[str]) -> str:
    by_lower_case = {one.lower(): one for one in known}
    close = difflib.get_close_matches(name.lower().replace("learning_rate", "lr"), by_lower_case, n=1, cutoff=0.65)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""
