"""`lit-llm check`, and `fit --dry-run`."""

import json
import sys
from contextlib import redirect_stdout

from lightning.pytorch.cli import LightningArgumentParser

from lit_llm import terminal
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import require
from lit_llm.forecast.gpus import GPUS
from lit_llm.run.check import Findings
from lit_llm.run.run import Run
from lit_llm.secrets import scrub_text


def add_gpu_options(parser: LightningArgumentParser) -> None:
    names = ", ".join(gpu.name for gpu in GPUS)
    parser.add_argument("--gpu", type=str, help=f"Forecast memory and time on a GPU that need not be here: {names}.")
    parser.add_argument("--device-memory", type=str, help="Plan for a GPU of this size that is not here, as in 80GB.")


def _add_options(parser: LightningArgumentParser) -> None:
    add_gpu_options(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")


def check(arguments: list[str]) -> None:
    if "--json" in arguments:
        _check_as_json(arguments)
        return
    cli = CommandLine("check", arguments, _add_options)
    cli.run().check(cli.config.ckpt_path, gpu=cli.config.gpu, device_memory=cli.config.device_memory)


def _check_as_json(arguments: list[str]) -> None:
    """Even a config that cannot be parsed gets its JSON object."""
    found = Findings()
    with redirect_stdout(sys.stderr), found.problems.noted():
        cli = CommandLine("check", arguments, _add_options)
        found = cli.run().examine(cli.config.ckpt_path, gpu=cli.config.gpu, device_memory=cli.config.device_memory)
    print(json.dumps({"ok": not found.problems, "problems": list(map(scrub_text, found.problems))} | found.figures))
    require(not found.problems, str(found.problems))


def dry_run(run: Run, ckpt_path: str | None, gpu: str | None, device_memory: str | None) -> None:
    print(run.config_text(is_planned_for_gpu=bool(gpu or device_memory)), end="")
    found = run.examine(ckpt_path, gpu=gpu, device_memory=device_memory)
    # As comments, so that the whole output is a config.
    print("\n" + "\n".join(f"# {label:<9}{terminal.visible(text)}" for label, text in found.lines.items()))
    require(not found.problems, str(found.problems))
