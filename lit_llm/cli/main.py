"""Picks the command, and turns the errors that a user can mend into a few lines."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from lit_llm import (
    quiet,  # noqa: F401 (some libraries speak as they are imported)
    terminal,
)
from lit_llm.errors import Interrupted, UserError

# A command's module is imported only when it runs, as most of them take seconds to import.
COMMANDS = {
    "fit": ("fit", "Train a model."),
    "validate": ("evaluate", "Score the validation rows, with the pretrained model or a --ckpt_path."),
    "test": ("evaluate", "Score the test rows, likewise."),
    "check": ("check", "Find out whether a run will work and fit, without loading any weights."),
    "preview": ("preview", "Show examples as the model gets them, with the target tokens highlighted."),
    "export": ("export", "Write a checkpoint as a model that plain transformers loads."),
    "push": ("export", "Upload an exported model or adapter to the hub."),
    "generate": ("generate", "Answer a prompt with a trained model, or chat with it."),
    "predict": ("predict", "Answer each row of a file."),
    "evaluate": ("compare", "Compare runs with their base model on held-out rows, and write a report."),
    "convert": ("convert", "Print the lit-llm config for an Axolotl config."),
    "recipes": ("recipes", "List the shipped configs, or print one."),
}

_EXAMPLE = "lit-llm fit --model.pretrained HuggingFaceTB/SmolLM2-135M-Instruct --data.sources chats.jsonl"


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(_usage())
        elif command == "--version":
            print(f"lit-llm {version('lit-llm')}")
        elif command in COMMANDS:
            getattr(import_module(f"lit_llm.cli.{COMMANDS[command][0]}"), command)(rest)
        else:
            raise UserError(f'there is no command "{command}"; the commands are {", ".join(COMMANDS)}')
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        terminal.fail(str(error))
        return 1
    except Interrupted as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 130
    return 0


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: lit-llm COMMAND [options]\n\n{commands}\n\nEach command has --help. To start:\n  {_EXAMPLE}"
