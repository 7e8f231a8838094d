"""`lit-llm fit`."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lit_llm import terminal
from lit_llm.callbacks.checkpoints import Checkpoints
from lit_llm.callbacks.interruption import Interruption
from lit_llm.callbacks.profiler import Profiler
from lit_llm.callbacks.teardown import TeardownInPlace
from lit_llm.callbacks.throughput import Throughput
from lit_llm.callbacks.validation import ValidationAtEnds
from lit_llm.cli import start
from lit_llm.cli.check import add_stand_in_options, dry_run
from lit_llm.cli.parsing import CommandLine
from lit_llm.errors import Interrupted, require
from lit_llm.run import ray_driver as on_ray
from lit_llm.run.failure import FailureWatch
from lit_llm.run.out_of_memory import guarded
from lit_llm.run.problems import require_no_cheap_problem
from lit_llm.run.report import Report, print_ending
from lit_llm.run.results import best_of, policy_in, write_results
from lit_llm.run.trainer import make_trainer, max_epochs_for, precision_for, tensorboard
from lit_llm.run_folder import RunFolder
from lit_llm.storage import atomically
from lit_llm.tracking.trackers import Trackers


def _add_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="Print the resolved config and the plan, and stop.")
    add_stand_in_options(parser)


def fit(arguments: list[str]) -> None:
    cli = CommandLine("fit", arguments, _add_options)
    folder = start.named_folder(cli) or start.new_folder(cli)
    if cli.config.dry_run:
        return dry_run(cli, _resolved(cli, folder))
    require(cli.config.device_memory is None, "--device-memory is for `check` and `fit --dry-run`")
    require(cli.config.gpu is None, "--gpu is for `check` and `fit --dry-run`; to train on GPUs, set trainer.devices")
    require_no_cheap_problem(cli)
    with folder.claimed():
        path = start.resume_from(cli.config_init.ckpt_path, folder)
        try:
            if cli.config_init.ray.num_workers:
                return on_ray.fit(cli, folder, path, train_on_worker)
            return train(cli, folder, path)
        except Interrupted as stop:
            if terminal.is_first_rank():
                again = f"lit-llm fit --trainer.default_root_dir {shlex.quote(str(folder.path))} --ckpt_path last"
                advice = (
                    f"To resume:\n  {again}" if folder.last.exists() else "Checkpoints are off, so nothing was saved."
                )
                terminal.err.print(terminal.visible(f"Stopped after step {stop.step:,}. {advice}"), style="yellow")
            raise


def train(cli: CommandLine, folder: RunFolder, path: Path | None, on_ray: bool = False, **settings: Any) -> None:
    """One rank's whole run, from the checkpoint at `path` if there is one. `settings` are the Trainer's."""
    options, module, data = cli.config_init, cli.model, cli.datamodule
    step = start.prepare_data(cli, path, "fit")
    options.validation.require_rows(len(data.prepared.splits["validation"]), options.export.checkpoint == "best")
    config = _resolved(cli, folder, settings.get("accelerator"))

    saves = options.trainer.enable_checkpointing is not False
    checkpoints, watch = Checkpoints(folder.checkpoints, options.checkpoint) if saves else None, FailureWatch()
    callbacks = [Throughput(), ValidationAtEnds(), _Records(folder, config), Report(folder, step), TeardownInPlace()]
    callbacks += [*options.validation.answering(), *options.validation.stopping(), *filter(None, [checkpoints])]
    callbacks += [Interruption(checkpoints, folder.stop_request)] if on_ray else [Interruption(checkpoints), watch]
    callbacks += [Profiler(folder.path / "profile", options.profile)] if options.profile.steps else []
    settings |= {"default_root_dir": str(folder.path), "max_epochs": max_epochs_for(options.trainer)}
    settings |= options.validation.trainer_settings(resuming=path is not None)
    # Points beyond the checkpoint are from the attempt that was cut short, and TensorBoard is told to drop them.
    board = tensorboard(folder.tensorboard, purge_step=step + 1 if path else 0)

    with Trackers(options.tracking, folder.path, yaml.safe_load(config), step) as trackers:
        trainer = make_trainer(cli, callbacks, [board, *trackers.loggers], **settings)
        with guarded(module, watch):
            trainer.fit(module, datamodule=data, ckpt_path=path)
            if trainer.fast_dev_run:  # type: ignore[attr-defined]
                return
            wants_last = options.export.checkpoint == "last"
            # The ranks of a sharded run have just saved the last step's weights, and need not gather them again.
            is_saved = module.is_sharded and saves and trainer.global_step > step
            last = module.whole_policy() if wants_last and not is_saved else None
        if trainer.is_global_zero:
            is_trusted = module.source.trust_remote_code
            if wants_last:
                policy = last or policy_in(folder.last, trust_remote_code=is_trusted)
                history = module.history.state
            else:
                policy, history = best_of(folder, is_trusted)
            write_results(policy, history, folder, options.export, trainer.strategy.root_device)
            trackers.log_artifacts([folder.config, folder.adapter, folder.model])
            print_ending(folder, has_validation=bool(len(data.prepared.splits["validation"])))


def train_on_worker(config: str, folder: Path, path: Path | None, **settings: Any) -> None:
    """A Ray worker's part. `settings` tell its Trainer where it is."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        file.write(config)
        file.flush()
        cli = CommandLine("fit", ["--config", file.name])
    train(cli, RunFolder(folder), path, on_ray=True, **settings)


def _resolved(cli: CommandLine, folder: RunFolder, accelerator: str | None = None) -> str:
    given = cli.config_init.trainer
    has_stand_in = bool(cli.config.get("gpu") or cli.config.get("device_memory"))
    return cli.resolved(
        {
            "ckpt_path": None,
            "trainer.default_root_dir": str(folder.path),
            "trainer.precision": precision_for(given, accelerator, has_stand_in),
            "trainer.max_epochs": max_epochs_for(given),
            "model.init_args.optimizer.lr": cli.model.lr,
            "data.init_args.template_date": cli.datamodule.date.isoformat(),
        }
    )


class _Records(L.Callback):
    """Writes the config and the list of dropped rows, once it is certain that the run will start.

    An earlier start's are replaced only by a run that takes a step, so the config is always one that trained.
    """

    def __init__(self, folder: RunFolder, config: str) -> None:
        self.folder, self.config = folder, config
        self._is_written = False

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        if not self.folder.config.exists():
            self._write(trainer, module)

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        if not self._is_written:
            self._write(trainer, module)

    def _write(self, trainer: L.Trainer, module: Any) -> None:
        self._is_written = True
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with atomically(self.folder.config) as path:
                path.write_text(self.config, encoding="utf-8")
            module.data.prepared.write_dropped_rows(self.folder.dropped_rows)
