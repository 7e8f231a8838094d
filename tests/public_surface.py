"""Describes what is public as plain data, and says where one such description breaks another.

Run as a script, it prints the description of whichever `lit_llm` it imports.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import typing
from unittest import mock

import lit_llm
from lit_llm.cli.main import main

MODULE_MEMBERS = ["export", "export_adapter", "load_from_checkpoint", "measure", "score"]
OBJECTIVE_MEMBERS = [*MODULE_MEMBERS, "objective", "data_class", "default_lr"]
# Beside the names that `lit_llm` exports: those that the docs name, and the members that users call or override.
MEMBERS = {
    "lit_llm.DPOModule": OBJECTIVE_MEMBERS,
    "lit_llm.RotationModule": OBJECTIVE_MEMBERS,
    "lit_llm.SFTModule": OBJECTIVE_MEMBERS,
    "lit_llm.Tuning": ["apply", "active_set", "merged", "save_adapter", "lr_factor", "freezes_base"],
    "lit_llm.callbacks.throughput.Throughput": [],
    "lit_llm.cli.main.main": [],
    "lit_llm.data.formats.layouts.Layout": [],
    "lit_llm.model.projector.ProjectorOptions": [],
    "lit_llm.objectives.base.PostTrainingModule": MODULE_MEMBERS,
    "lit_llm.objectives.sums.Sums": ["__add__", "means"],
    "lit_llm.secrets.scrub_config": [],
    "lit_llm.secrets.scrub_text": [],
    "lit_llm.strategies.sharded.Sharded": ["shard", "gather", "scatter", "local_optimizer", "prepare_state"],
    "lit_llm.tracking.trackers.Trackers": ["log_artifacts", "close", "__enter__", "__exit__"],
    "lit_llm.tuning.active.ActiveSet": ["place", "turn_to"],
}
PUBLIC_BASES = {"ValueError", "LightningModule", "LightningDataModule", "Strategy", "Callback"}
PUBLIC_BASES |= {"PostTrainingModule", "SFTModule", "Tuning"}
# The other flags of `trainer` are Lightning's to keep or change.
TRAINER_SETTINGS = """accelerator accumulate_grad_batches callbacks default_root_dir devices enable_checkpointing
    gradient_clip_val log_every_n_steps logger max_epochs max_steps num_sanity_val_steps precision strategy"""


def plain(value):
    """A default as JSON, in a form that does not change when its class gains a field or moves."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | dict):
        return json.loads(json.dumps(value))
    return f"<{value.__name__}>" if inspect.isclass(value) else f"<a {type(value).__name__}>"


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for member in typing.get_args(annotation) for value in literals(member)]


def argument(*, position=None, by_name=True, default=inspect.Parameter.empty, choices=()):
    described = {"position": position, "by_name": by_name, "choices": list(choices)}
    return described if default is inspect.Parameter.empty else described | {"default": plain(default)}


def arguments_of(function):
    arguments = {}
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(parameters):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            arguments["*" if one.kind is one.VAR_POSITIONAL else "**"] = argument(default=None)
            continue
        arguments[one.name] = argument(
            position=None if one.kind is one.KEYWORD_ONLY else position,
            by_name=one.kind is not one.POSITIONAL_ONLY,
            default=one.default,
            choices=literals(one.annotation),
        )
    return arguments


def constructor_arguments(kind):
    """With the arguments that `**kwargs` passes on to our own base classes in its place."""
    if typing.is_typeddict(kind):
        return {
            key: argument(default=inspect.Parameter.empty if key in kind.__required_keys__ else None)
            for key in kind.__annotations__
        }
    arguments = {"**": argument(default=None)}
    for base in kind.__mro__:
        if "**" in arguments and "__init__" in vars(base) and base.__module__.startswith("lit_llm"):
            del arguments["**"]
            inherited = arguments_of(base.__init__)
            if arguments:
                inherited = {name: one | {"position": None} for name, one in inherited.items()}
            arguments = inherited | arguments
    arguments.pop("**", None)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.default_factory is not dataclasses.MISSING and field.name in arguments:
            arguments[field.name]["default"] = plain(field.default_factory())
    return arguments


def describe_name(path):
    """A class, a function, or a class's member. A name that is gone raises an ImportError or an AttributeError."""
    value = pkgutil.resolve_name(path)
    if inspect.isroutine(value):
        return {"arguments": arguments_of(value)}
    if not inspect.isclass(value) or path.endswith(".data_class"):
        return {"value": plain(value)}
    return {
        "arguments": constructor_arguments(value),
        "bases": [base.__name__ for base in value.__mro__[1:] if base.__name__ in PUBLIC_BASES],
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
    }


def parser_of(command):
    """The parser that answers a command's `--help`, whichever subclass of argparse's it is."""
    with (
        mock.patch.object(argparse.ArgumentParser, "format_help", autospec=True, return_value="") as format_help,
        contextlib.suppress(SystemExit),
    ):
        main([command, "--help"])
    assert format_help.called, f"there is no command {command}"
    return format_help.call_args.args[0]


def is_ours(flag):
    if flag.startswith("--trainer."):
        return flag.removeprefix("--trainer.") in TRAINER_SETTINGS.split()
    return not flag.endswith(("+", ":keep", ":discard", "print_shtab"))  # which jsonargparse adds


def describe_command(command):
    arguments = {}
    actions = parser_of(command)._actions
    positionals = [action for action in actions if not action.option_strings]
    for action in actions:
        default = inspect.Parameter.empty if action.required else action.default
        choices = action.choices or literals(getattr(action, "_typehint", None))
        if not action.option_strings:
            position = positionals.index(action)
            described = argument(position=position, by_name=False, default=default, choices=choices)
            arguments[f"argument {position + 1}"] = described
        for flag in filter(is_ours, action.option_strings):
            arguments[flag] = argument(default=default, choices=choices) | {"is_switch": action.nargs == 0}
    return {"arguments": arguments}


def listed_by(*arguments):
    """The first word of each line in the list that a command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(arguments)
    longest_paragraph = max((part.splitlines() for part in printed.getvalue().split("\n\n")), key=len)
    return [line.split()[0] for line in longest_paragraph]


def describe():
    paths = [f"lit_llm.{name}" for name in lit_llm.__all__]
    paths += [path for owner, members in MEMBERS.items() for path in [owner, *(f"{owner}.{one}" for one in members)]]
    return {
        "names": {path: describe_name(path) for path in sorted(set(paths))},
        "commands": {command: describe_command(command) for command in listed_by("--help")},
        "recipes": listed_by("recipes"),
        "strategies": list(pkgutil.resolve_name("lit_llm.strategies.names.NAMES")),
    }


def breaks(released, now):
    """Each way in which a use of `released` would fail, or mean something else, with `now`."""
    if released.get("value") != now.get("value"):
        yield f"the value was {released.get('value')!r} and is {now.get('value')!r}"
    for base in set(released.get("bases", ())) - set(now.get("bases", ())):
        yield f"{base} is no longer a base class"
    for method in set(now.get("abstract", ())) - set(released.get("abstract", ())):
        yield f"subclasses must now define {method}"
    old_arguments = released.get("arguments", {})
    new_arguments = now.get("arguments", {})
    for name, old in old_arguments.items():
        yield from (f"{name} {change}" for change in argument_breaks(old, new_arguments.get(name)))
    for name, new in new_arguments.items():
        if name not in old_arguments and "default" not in new:
            yield f"{name} is new and required"


def argument_breaks(old, new):
    if new is None:
        yield "is gone"
        return
    if old["position"] not in (None, new["position"]):
        yield f"is no longer at position {old['position']}"
    if old["by_name"] and not new["by_name"]:
        yield "can no longer be given by name"
    if "default" in old and "default" not in new:
        yield "is now required"
    elif "default" in old and old["default"] != new["default"]:
        yield f"defaulted to {old['default']!r} and defaults to {new['default']!r}"
    if old.get("is_switch") != new.get("is_switch"):
        yield "now needs a value" if old["is_switch"] else "no longer takes a value"
    for choice in old["choices"]:
        if new["choices"] and choice not in new["choices"]:
            yield f"no longer takes {choice!r}"


def as_json(value, depth):
    """JSON with one entry on each line, down to `depth` levels: one line for each argument."""
    if depth == 0 or not value or not isinstance(value, dict):
        return json.dumps(value)
    entries = ",\n".join(f"{json.dumps(key)}: {as_json(one, depth - 1)}" for key, one in value.items())
    return "{\n " + entries.replace("\n", "\n ") + "\n}"


if __name__ == "__main__":
    print(as_json(describe(), depth=4))
