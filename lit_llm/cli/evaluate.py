"""`lit-llm validate` and `test`."""

from lit_llm import terminal
from lit_llm.cli import start
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import require
from lit_llm.run.failure import FailureWatch
from lit_llm.run.out_of_memory import guarded
from lit_llm.run.report import print_results
from lit_llm.run.trainer import make_trainer, tensorboard


def validate(arguments: list[str]) -> None:
    _evaluate("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    _evaluate("test", "test", arguments)


def _evaluate(command: str, prefix: str, arguments: list[str]) -> None:
    cli = CommandLine(command, arguments)
    options, folder = cli.config_init, start.named_folder(cli)
    path = start.chosen(options.ckpt_path, folder) if options.ckpt_path else None
    step = start.prepare_data(cli, path, command)
    if options.ray.num_workers:
        terminal.note(f"{command} runs here, and not on Ray's workers")
    watch = FailureWatch()
    trainer = make_trainer(cli, [watch, *options.validation.answering()], [], enable_checkpointing=None)
    with guarded(cli.model, watch):
        scores = getattr(trainer, command)(cli.model, datamodule=cli.datamodule, ckpt_path=path, verbose=False)
    require(scores, f"nothing was scored, because trainer.limit_{prefix}_batches is 0")
    figures = {name: value for name, value in scores[0].items() if name != "step"}
    if not trainer.is_global_zero:
        return
    print_results(f"{path} (step {step:,})" if path else cli.model.source.name, figures)
    if folder is not None and options.trainer.logger is not False:
        # Beside a run's own curves, these figures are a run of their own: their rows may be other ones.
        board = tensorboard(folder.tensorboard / command if folder.contents() else folder.tensorboard)
        board.log_metrics(figures, step)
        board.finalize("success")
