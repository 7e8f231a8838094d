"""The parser of the commands that take flags and no config."""

from typing import NoReturn

from jsonargparse import ArgumentParser


class FlagParser(ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"lit-llm {command}", description=description, allow_abbrev=True)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if message.startswith("Parser key"):  # a wrong type, in many lines
            from lit_llm.cli.parse_errors import shortened  # slow to import

            message = "--" + shortened(message, [])
        super().error(message, ex)
