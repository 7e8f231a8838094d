"""`lit-llm fit`."""

import shlex

from lightning.pytorch.cli import LightningArgumentParser

from lit_llm import terminal
from lit_llm.cli.check import add_gpu_options, dry_run
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import Interrupted, require
from lit_llm.run_folder import RunFolder


def _add_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="Print the resolved config and the plan, and stop.")
    add_gpu_options(parser)


def fit(arguments: list[str]) -> None:
    cli = CommandLine("fit", arguments, _add_options)
    run = cli.run()
    given = cli.config
    if given.dry_run:
        return dry_run(run, given.ckpt_path, given.gpu, given.device_memory)
    require(given.device_memory is None, "--device-memory is for `check` and `fit --dry-run`")
    require(given.gpu is None, "--gpu is for `check` and `fit --dry-run`; to train on GPUs, set trainer.devices")
    try:
        return run.fit(given.ckpt_path)
    except Interrupted as stop:
        if terminal.is_first_rank():
            message = f"Stopped after step {stop.step:,}. {_how_to_resume(run.folder)}"
            terminal.err.print(terminal.visible(message), style="yellow")
        raise


def _how_to_resume(folder: RunFolder) -> str:
    if not folder.last.exists():
        return "Checkpoints are off, so nothing was saved."
    return f"To resume:\n  lit-llm fit --trainer.default_root_dir {shlex.quote(str(folder.path))} --ckpt_path last"
