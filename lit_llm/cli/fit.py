"""`lit-llm fit`."""

from lightning.pytorch.cli import LightningArgumentParser

from lit_llm.cli.check import add_gpu_options, dry_run
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import require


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
    return run.fit(given.ckpt_path)
