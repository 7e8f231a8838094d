"""A run: a module, its data and a folder. The commands build one, and so can a Python program."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import yaml

from lit_llm import terminal
from lit_llm.callbacks.base_extras import BaseExtras
from lit_llm.callbacks.checkpoints import CheckpointOptions, CheckpointSaver
from lit_llm.callbacks.ending import EarlyEnd
from lit_llm.callbacks.hparams import HParams
from lit_llm.callbacks.interruption import Interruption
from lit_llm.callbacks.profiler import ProfileOptions, Profiler
from lit_llm.callbacks.teardown import TeardownInPlace
from lit_llm.callbacks.throughput import Throughput
from lit_llm.callbacks.validation import ResumedPatience, ValidationAtEnds, ValidationOptions
from lit_llm.checkpoint.resume import chosen
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import Interrupted, require
from lit_llm.export.options import ExportOptions
from lit_llm.export.writing import require_vacant
from lit_llm.options import as_options
from lit_llm.policy import Policy
from lit_llm.quiet import quiet_libraries
from lit_llm.run import config_yaml, ray_driver, report, slurm
from lit_llm.run.check import Findings
from lit_llm.run.config import RunConfig
from lit_llm.run.dry_run import DryRun
from lit_llm.run.export import best_of, export_checkpoint, policy_in, write_results
from lit_llm.run.failure import FailureWatch
from lit_llm.run.out_of_memory import guarded
from lit_llm.run.problems import require_no_cheap_problem
from lit_llm.run.ray import RayOptions
from lit_llm.run.shared_folder import SharedFolderCheck
from lit_llm.run.trainer import TrainerArguments
from lit_llm.run_folder import RunFolder
from lit_llm.seeds import check_seed, run_seed
from lit_llm.tracking.guard import guarded_output
from lit_llm.tracking.options import TrackingOptions
from lit_llm.tracking.tensorboard import Board
from lit_llm.tracking.trackers import Trackers
from lit_llm.training.module import PostTrainingModule
from lit_llm.tuning import Rotation

Group = Mapping[str, Any] | None


class Run:
    """Trains, resumes, scores, checks and exports, as the commands of the same names do."""

    def __init__(
        self,
        module: PostTrainingModule,
        data: PostTrainingData,
        folder: str | Path | None = None,
        *,
        trainer: Group = None,
        validation: ValidationOptions | Group = None,
        checkpoint: CheckpointOptions | Group = None,
        export: ExportOptions | Group = None,
        tracking: TrackingOptions | Group = None,
        profile: ProfileOptions | Group = None,
        ray: RayOptions | Group = None,
        seed: int | None = None,
        as_given: Group = None,
    ) -> None:
        """Each argument from `trainer` to `ray` is the config's group of that name, as a dict.

        Args:
            folder: The run folder. By default `trainer["default_root_dir"]`, or a new one under `runs/`.
            seed: By default the one given to Lightning's `seed_everything`, or 42.
            as_given: The config that these arguments come from, for config.yaml. By default, they are spelled out.
        """
        require(
            isinstance(module, PostTrainingModule), f"Run takes a lit-llm module first, not {type(module).__name__}"
        )
        self.module = module
        self.seed = run_seed() if seed is None else seed
        check_seed(self.seed)
        self.config = RunConfig(
            model=module.settings,
            data=data,
            trainer=TrainerArguments.of(trainer or {}, folder),
            validation=as_options(ValidationOptions, validation, "validation"),
            checkpoint=as_options(CheckpointOptions, checkpoint, "checkpoint"),
            export=as_options(ExportOptions, export, "export"),
            tracking=as_options(TrackingOptions, tracking, "tracking"),
            profile=as_options(ProfileOptions, profile, "profile"),
            ray=as_options(RayOptions, ray, "ray"),
        )
        self._as_given = as_given
        self._folder = self.config.named_folder
        self._is_sharded = False  # by an earlier Trainer, which leaves the module of no use to another

    @property
    def folder(self) -> RunFolder:
        self._folder = self._folder or self.config.new_folder()
        return self._folder

    def fit(self, ckpt_path: str | Path | None = None) -> None:
        """Train and export. `ckpt_path` is a checkpoint to resume from, or `last` for the folder's, if it has one."""
        self._begin()
        with guarded_output():
            require_no_cheap_problem(self.config, ckpt_path)
            try:
                with self.folder.claimed():
                    path = self.config.checkpoint_to_resume(ckpt_path, self.folder)
                    if path is None and self.module.is_trained:
                        self._tell_of_trained_module()
                    if self.config.ray.num_workers:
                        ray_driver.fit(self.config, self.folder, path, self._for_worker())
                    else:
                        self._train(path)
            except Interrupted as stop:
                if terminal.is_first_rank():
                    self._tell_of(stop)
                raise

    def _tell_of_trained_module(self) -> None:
        problem = "the module has been trained already"
        require(not self.config.ray.num_workers, f"{problem}, and Ray's workers load `pretrained`; export it first")
        terminal.warn(f"{problem}, and this run starts from those weights; for the pretrained ones, make a new module")

    def _tell_of(self, stop: Interrupted) -> None:
        message = f"Stopped after step {stop.step:,}. {self.folder.how_to_resume()}"
        terminal.err.print(terminal.visible(message), style="yellow")
        if stop.wants_requeue and self.config.named_folder and self.folder.last.exists():
            slurm.requeue()
        elif stop.wants_requeue:
            terminal.warn("the job is not requeued: to resume, it needs checkpoints and a trainer.default_root_dir")

    def validate(self, ckpt_path: str | Path | None = None) -> dict[str, float]:
        """The metrics on the validation rows: of a checkpoint, `last` or `best`, or else of the module as it is."""
        return self._evaluate("validate", "val", ckpt_path)

    def test(self, ckpt_path: str | Path | None = None) -> dict[str, float]:
        """As `validate`, on the test rows."""
        return self._evaluate("test", "test", ckpt_path)

    def examine(
        self, ckpt_path: str | Path | None = None, *, gpu: str | None = None, device_memory: str | None = None
    ) -> Findings:
        """As `check`, but print no table and raise no error."""
        self._begin()
        findings = Findings(self.module.objective_settings)
        findings.examine(self.config, ckpt_path, gpu, device_memory)
        if self.module.is_trained and "Resume" not in findings.lines:
            with findings.problems.noted():
                self._tell_of_trained_module()
        return findings

    def check(
        self, ckpt_path: str | Path | None = None, *, gpu: str | None = None, device_memory: str | None = None
    ) -> dict[str, Any]:
        """Find out whether `fit` will work and fit, without loading weights. Gives the figures of `check --json`.

        Args:
            gpu: A GPU to forecast for, such as `H100`. It need not be here.
            device_memory: Instead, only its size, such as `80GB`.
        """
        findings = self.examine(ckpt_path, gpu=gpu, device_memory=device_memory)
        if findings.lines:
            report.print_table(**findings.lines)
        require(not findings.problems, str(findings.problems))
        terminal.out.print("No problem was found.", style="green")
        return findings.figures

    def export(
        self,
        folder: str | Path,
        ckpt_path: str | Path = "last",
        *,
        adapter: bool = False,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        """Write a checkpoint for plain transformers, or its adapter for peft. `options` are of the `export` group."""
        if not terminal.is_first_rank():
            return
        folder = Path(folder).expanduser()
        require_vacant(folder, overwrite)
        export_checkpoint(
            chosen(ckpt_path, self._folder),
            folder,
            as_options(ExportOptions, options, "export"),
            adapter=adapter,
            overwrite=overwrite,
            trust_remote_code=self.config.model.source.trust_remote_code,
        )

    def config_text(self, accelerator: str | None = None, is_planned_for_gpu: bool = False) -> str:
        """The text of config.yaml, with what was left to a default filled in."""
        config = self.config
        filled_in = {
            "ckpt_path": None,
            "trainer.default_root_dir": str(self.folder.path),
            "trainer.precision": config.trainer.precision(accelerator, is_planned_for_gpu),
            "model.init_args.optimizer.lr": config.model.lr,
            "data.init_args.template_date": config.data.date.isoformat(),
        }
        tuning = config.model.given_tuning
        spells_tuning = self._given["model"].get("init_args", {}).get("tuning")  # a subclass may make its own
        if spells_tuning and isinstance(tuning, Rotation):  # its turn may come from a checkpoint of 0.1.0
            filled_in["model.init_args.tuning.init_args.every_n_steps"] = tuning.every_n_steps
        return config_yaml.resolved(self._given, filled_in)

    @cached_property
    def _given(self) -> Mapping[str, Any]:
        arguments = {"seed_everything": self.seed, **vars(self.config), "model": self.module}
        return self._as_given or config_yaml.described(arguments)

    def _begin(self) -> None:
        quiet_libraries()
        L.seed_everything(self.seed, workers=True, verbose=False)

    def _take_unsharded_module(self, path: Path | None) -> None:
        if self._is_sharded:
            require(path, 'the module is sharded by an earlier call; pass a ckpt_path, such as "last"')
            self.module = type(self.module)(**self.module.init_args)
            self.config = replace(self.config, model=self.module.settings)

    def _train(self, path: Path | None, **placement: Any) -> None:
        """One rank's whole run, from the checkpoint at `path` if there is one. `placement` is a Ray worker's."""
        self._take_unsharded_module(path)
        config = self.config
        folder = self.folder
        step = config.prepare_data(path, "fit")
        config.require_validation_rows()
        DryRun(config).check_start(path, self.module.objective_settings)
        text = self.config_text(placement.get("accelerator"))
        watch = FailureWatch()
        is_trial = bool(config.trainer["fast_dev_run"])
        saves = config.trainer.saves_checkpoints and not is_trial
        saver = CheckpointSaver(folder.checkpoints, config.checkpoint) if saves else None
        # No signal reaches a Ray worker, and Ray itself watches for a failure.
        interruption = Interruption(saver, request=folder.stop_request if placement else None)
        # Points beyond the checkpoint are from the attempt that was cut short, and TensorBoard is told to drop them.
        board = Board(folder.tensorboard, purge_step=step + 1 if path else 0)
        callbacks = [
            Throughput(),
            None if placement else watch,
            SharedFolderCheck(folder, step) if saves or placement else None,
            ValidationAtEnds(),
            config_yaml.ConfigWriter(folder, text),
            report.Report(folder, step),
            HParams(board),
            EarlyEnd(folder),
            BaseExtras(folder.base_extras) if saves else None,
            TeardownInPlace(),
            *config.validation.answering(),
            *config.validation.stopping(),
            ResumedPatience(),
            saver,
            interruption,
            Profiler(folder.path / "profile", config.profile) if config.profile.steps else None,
        ]
        arguments = {"default_root_dir": str(folder.path), **config.fit_arguments(resuming=path is not None)}

        with Trackers(config.tracking, folder.path, yaml.safe_load(text), step) as trackers, closing(interruption):
            loggers = [board, *trackers.loggers]
            trainer = config.trainer.build(list(filter(None, callbacks)), loggers, **placement, **arguments)
            with guarded(config, watch):
                trainer.fit(self.module, datamodule=config.data, ckpt_path=path)
                self._is_sharded = self.module.backend.shards
                if is_trial:
                    return
                # The ranks of a sharded run have just saved the last step's weights, and need not gather them again.
                is_saved = self._is_sharded and saves and trainer.global_step > step
                last = self.module.whole_policy() if config.export.checkpoint == "last" and not is_saved else None
                with watch.others_waiting(trainer):
                    if trainer.is_global_zero:
                        self._write_results(last, trainer.strategy.root_device)
                        trackers.log_artifacts([folder.config, folder.adapter, folder.model])
                        trackers.close()
            if trainer.is_global_zero:
                has_validation = bool(len(config.data.prepared.splits["validation"]))
                report.print_ending(folder, has_model=config.export.model, has_validation=has_validation)

    def _write_results(self, last: Policy | None, device: torch.device) -> None:
        """`last` is the trained policy, where it is in memory in one piece."""
        config = self.config
        is_trusted = config.model.source.trust_remote_code
        if config.export.checkpoint == "last":
            policy = last or policy_in(self.folder.last, trust_remote_code=is_trusted)
            history = self.module.history.state
        else:
            policy, history = best_of(self.folder, is_trusted)
        write_results(policy, history, self.folder, config.export, device)

    def _evaluate(self, stage: str, prefix: str, ckpt_path: str | Path | None) -> dict[str, float]:
        self._begin()
        folder = self._folder
        path = chosen(ckpt_path, folder) if ckpt_path else None
        self._take_unsharded_module(path)
        config = self.config
        step = config.prepare_data(path, stage)
        if config.ray.num_workers:
            terminal.note(f"{stage} runs here, and not on Ray's workers")
        watch = FailureWatch()
        trainer = config.trainer.build([watch, *config.validation.answering()], [], enable_checkpointing=None)
        evaluate = trainer.validate if stage == "validate" else trainer.test
        with guarded(config, watch):
            scores = evaluate(self.module, datamodule=config.data, ckpt_path=path, verbose=False)
        self._is_sharded = self.module.backend.shards
        require(scores, f"nothing was scored, because trainer.limit_{prefix}_batches is 0")
        figures = {name: value for name, value in scores[0].items() if name != "step"}
        if not trainer.is_global_zero:
            return figures
        if path is None:
            step = self.module.history.state.step or 0
        subject = path or config.model.source.name
        report.print_results(f"{subject} (step {step:,})" if path or step else str(subject), figures)
        if folder is not None and config.trainer["logger"] is not False:
            # Beside a run's own curves, these figures are a run of their own: their rows may be other ones.
            board = Board(folder.tensorboard / stage if folder.contents() else folder.tensorboard)
            board.log_metrics(figures, step)
            board.finalize("success")
        return figures

    def _for_worker(self) -> partial[None]:
        """What each of Ray's workers calls. The module and the data travel as their arguments, with nothing loaded."""
        groups = {name: value for name, value in vars(self.config).items() if name not in ("model", "data")}
        groups["trainer"] = self.config.trainer | {"default_root_dir": str(self.folder.path.absolute())}
        module = partial(type(self.module), **self.module.init_args)
        data = partial(type(self.config.data), **self.config.data.init_args)
        return partial(_train_on_worker, module, data, groups | {"seed": self.seed, "as_given": self._given})


def _train_on_worker(
    module: partial[PostTrainingModule],
    data: partial[PostTrainingData],
    arguments: dict[str, Any],
    path: Path | None,
    **placement: Any,
) -> None:
    run = Run(module(), data(), **arguments)
    run._begin()
    run._train(path, **placement)
