"""`lit-llm convert`."""

import argparse
import sys
from pathlib import Path

from lit_llm.axolotl import convert_file
from lit_llm.cli.main import COMMANDS
from lit_llm.errors import require


def convert(arguments: list[str]) -> None:
    example = "For example: lit-llm convert lora.yml > my.yaml && lit-llm check --config my.yaml"
    parser = argparse.ArgumentParser("lit-llm convert", description=COMMANDS["convert"][1], epilog=example)
    parser.add_argument("file", type=Path, help="the Axolotl config")
    parser.add_argument("--gpus", type=int, help="how many GPUs Axolotl ran it on, which decides the size of a step")
    given = parser.parse_args(arguments)
    require(given.gpus is None or given.gpus > 0, f"--gpus must be at least 1, not {given.gpus}")
    sys.stdout.write(convert_file(given.file.expanduser(), given.gpus))
