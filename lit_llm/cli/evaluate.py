"""`lit-llm validate` and `test`."""

from lit_llm.cli.parsing import CommandLine


def validate(arguments: list[str]) -> None:
    cli = CommandLine("validate", arguments)
    cli.run().validate(cli.config.ckpt_path)


def test(arguments: list[str]) -> None:
    cli = CommandLine("test", arguments)
    cli.run().test(cli.config.ckpt_path)
