"""`lit-llm fit`, `validate` and `test`."""

import os
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from lit_llm import checkpoint as checkpoints
from lit_llm import terminal
from lit_llm.callbacks.checkpoints import Checkpoints
from lit_llm.callbacks.progress import StepProgress
from lit_llm.callbacks.throughput import Throughput
from lit_llm.callbacks.validation import ValidationAtEnds
from lit_llm.cli.parsing import CommandLine
from lit_llm.cli.report import Report, print_ending, print_results
from lit_llm.cli.run_folder import RunFolder
from lit_llm.errors import UserError, require
from lit_llm.storage import atomically

# The first rank names a new run's folder, and the ranks that it starts find the name here.
_FOLDER_VARIABLE = "LIT_LLM_RUN_FOLDER"


def fit(arguments: list[str]) -> None:
    cli = CommandLine("fit", arguments)
    options, module, data = cli.config_init, cli.model, cli.datamodule
    folder = _named_folder(cli) or _new_folder()
    path = _resume_from(options.ckpt_path, folder)
    step = _prepare(cli, path, "fit")
    require(
        len(data.prepared.splits["validation"]) or not options.validation.trainer_settings(resuming=False),
        "validation is configured, but there are no validation rows: set data.holdout or data.val_sources",
    )

    settings = {"default_root_dir": str(folder.path), "precision": _precision(options.trainer)}
    if options.trainer.max_epochs is None and options.trainer.max_steps == -1:
        settings["max_epochs"] = -1 if options.trainer.max_time else 1
    resolved = {f"trainer.{name}": value for name, value in settings.items()} | {
        "ckpt_path": None,
        "model.init_args.optimizer.lr": module.lr,
        "data.init_args.template_date": data.date.isoformat(),
    }
    callbacks = [Throughput(), ValidationAtEnds(), _Records(folder, cli.resolved(resolved)), Report(folder, step)]
    if options.trainer.enable_checkpointing is not False:
        callbacks.append(Checkpoints(folder.checkpoints, options.checkpoint))
    else:
        require(not options.checkpoint.every_n_steps, "checkpoint.every_n_steps is set, but checkpointing is disabled")
    # Points beyond the checkpoint are from the attempt that was cut short, and TensorBoard is told to drop them.
    board = _tensorboard(folder.tensorboard, purge_step=step + 1 if path else None)
    settings |= options.validation.trainer_settings(resuming=path is not None)
    trainer = _trainer(cli, callbacks, board, **settings)
    trainer.fit(module, datamodule=data, ckpt_path=path, weights_only=True)

    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        if module.tuning.freezes_base:
            module.export_adapter(folder.adapter, overwrite=True)
        if options.export.model:
            module.export(folder.model, overwrite=True)
        print_ending(folder, has_validation=bool(len(data.prepared.splits["validation"])))


def validate(arguments: list[str]) -> None:
    _evaluate("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    _evaluate("test", "test", arguments)


def _evaluate(command: str, prefix: str, arguments: list[str]) -> None:
    cli = CommandLine(command, arguments)
    folder, path = _named_folder(cli), cli.config_init.ckpt_path
    if path == "last":
        if folder is None:
            raise UserError("--ckpt_path last needs to know the run: set trainer.default_root_dir")
        path = folder.last
    step = _prepare(cli, path, command)
    trainer = _trainer(cli, [], None, precision=_precision(cli.config_init.trainer), enable_checkpointing=None)
    run = getattr(trainer, command)
    scores = run(cli.model, datamodule=cli.datamodule, ckpt_path=path, verbose=False, weights_only=True)
    require(scores, f"nothing was scored, because trainer.limit_{prefix}_batches is 0")
    figures = {name: value for name, value in scores[0].items() if name != "step"}
    if not trainer.is_global_zero:
        return
    print_results(f"{path} (step {step:,})" if path else cli.model.origin.name, figures)
    if folder is not None and cli.config_init.trainer.logger is not False:
        # Beside a run's own curves, these figures are a run of their own: their rows may be other ones.
        board = _tensorboard(folder.tensorboard / command if folder.contents() else folder.tensorboard)
        board.log_metrics(figures, step)
        board.finalize("success")


def _named_folder(cli: CommandLine) -> RunFolder | None:
    root = cli.config_init.trainer.default_root_dir
    return None if root is None else RunFolder(Path(root).expanduser())


def _new_folder() -> RunFolder:
    if terminal.is_first_rank() or _FOLDER_VARIABLE not in os.environ:
        os.environ[_FOLDER_VARIABLE] = str(RunFolder.new().path)
    return RunFolder(Path(os.environ[_FOLDER_VARIABLE]))


def _resume_from(asked: str | None, folder: RunFolder) -> Path | None:
    """The checkpoint to continue from. Refuses a folder that holds another run."""
    require(folder.path.is_dir() or not folder.path.exists(), f"trainer.default_root_dir: {folder.path} is a file")
    if asked == "last" and folder.last.exists():
        return folder.last
    if asked == "last":
        results = [path for path in (folder.model, folder.adapter) if path.exists()]
        require(not results, f"{folder.path} has a result but no checkpoint; choose another trainer.default_root_dir")
        terminal.note(f"{folder.path} has no checkpoint yet, so the run starts from the beginning")
        return None
    is_own = asked is not None and Path(asked).resolve().parent == folder.checkpoints.resolve()
    if (contents := folder.contents()) and not is_own and terminal.is_first_rank():
        raise UserError(
            f"{folder.path} holds a run already (it has {contents[0].name}). "
            "Resume it with --ckpt_path last, or choose another --trainer.default_root_dir."
        )
    return None if asked is None else Path(asked)


def _prepare(cli: CommandLine, path: Path | str | None, stage: str) -> int:
    """Read the data before anything is written or loaded, and give the number of steps done so far."""
    module, data, step = cli.model, cli.datamodule, 0
    module.accept(data)
    if path is not None:
        checkpoint = checkpoints.read(path)
        data.keep_date(checkpoint.get(type(data).__qualname__))
        step = checkpoint["global_step"]
    data.prepare(module.tokenizer, module.max_positions)
    data.require_rows(stage)
    return step


def _precision(trainer: Any) -> str | int:
    if trainer.precision is not None:
        return trainer.precision
    if trainer.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "32-true"


def _tensorboard(folder: Path, **options: Any) -> TensorBoardLogger:
    return TensorBoardLogger(folder, name="", version="", default_hp_metric=False, **options)


def _trainer(
    cli: CommandLine, callbacks: list[L.Callback], board: TensorBoardLogger | None, **settings: Any
) -> L.Trainer:
    """The config's Trainer, with TensorBoard beside its own loggers, and our progress bar unless it has one."""
    given = cli.config_init.trainer
    loggers = [*_listed(board), *_listed(given.logger)] if given.logger is not False else []
    if given.enable_progress_bar is not False and not any(
        isinstance(one, ProgressBar) for one in _listed(given.callbacks)
    ):
        callbacks = [*callbacks[:1], StepProgress(), *callbacks[1:]]
    summary = bool(given.enable_model_summary)
    return cli.make_trainer(callbacks, logger=loggers or False, enable_model_summary=summary, **settings)


def _listed(value: Any) -> list[Any]:
    return [] if value is None or value is True else list(value) if isinstance(value, list | tuple) else [value]


class _Records(L.Callback):
    """Writes the config and the list of dropped rows, once it is certain that the run will start."""

    def __init__(self, folder: RunFolder, config: str) -> None:
        self.folder, self.config = folder, config

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with atomically(self.folder.config) as path:
                path.write_text(self.config, encoding="utf-8")
            module.data.prepared.write_losses(self.folder.dropped_rows)
