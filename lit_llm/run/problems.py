"""Finds a config's problems, all at once, without loading any weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning.pytorch.profilers import PyTorchProfiler

from lit_llm import terminal
from lit_llm.callbacks.samples import require_no_pipeline
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.reading import open_source
from lit_llm.errors import UserError, require
from lit_llm.export.exporting import check_ahead
from lit_llm.export.original_base import check_merge_into
from lit_llm.model.adapter_folders import without_contained
from lit_llm.model.loading import MissingWeights, ModelSource
from lit_llm.run.config import RunConfig
from lit_llm.run.dry_run import DryRun
from lit_llm.training import preflight


class Problems(list[str]):
    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError) as error:
            if str(error) not in self:
                self.append(str(error))

    def __str__(self) -> str:
        return self[0] if len(self) == 1 else f"{len(self)} problems:" + "".join(f"\n  - {one}" for one in self)


def cheap_problems(config: RunConfig, ckpt_path: str | Path | None, needs_weights: bool = True) -> Problems:
    """With every file and model that the config names, and between its groups."""
    problems = Problems()
    for check in _checks(config, ckpt_path, needs_weights):
        with problems.noted():
            check()
    return problems


def require_no_cheap_problem(config: RunConfig, ckpt_path: str | Path | None) -> None:
    """Before any other rank is started, too."""
    problems = cheap_problems(config, ckpt_path)
    dry_run = DryRun(config)
    with problems.noted():
        dry_run.require_devices()
    if not problems:
        preflight.check_strategy(config.model, dry_run.trainer_settings, dry_run.backend)
        check_callbacks(dry_run)
    require(not problems, str(problems))


def check_callbacks(dry_run: DryRun) -> None:
    """The refusals that our callbacks make when a Trainer sets them up."""
    config = dry_run.config
    if config.validation.prompts:
        require_no_pipeline(dry_run.backend)
    if config.validation.answer_metrics:
        require_no_pipeline(dry_run.backend, "validation.metrics")
    profiler = config.trainer["profiler"]
    has_other_profiler = profiler == "pytorch" or isinstance(profiler, PyTorchProfiler)
    config.profile.require_fit(dry_run.trainer_settings.ranks, has_other_profiler)


def _note_missing_weights(source: ModelSource) -> None:
    """A forecast for another machine needs the config alone."""
    try:
        source.require_weights()
    except MissingWeights as missing:
        terminal.note(f"The forecast needs no weights, but the run will: {missing}")


def _checks(config: RunConfig, ckpt_path: str | Path | None, needs_weights: bool) -> Iterator[Callable[[], object]]:
    source = config.model.source
    data = config.data
    yield partial(config.model.require_data_class, data)
    for one in (source, *config.model.second_sources):
        yield one.require_weights if needs_weights else partial(_note_missing_weights, one)
    yield lambda: source.config and ChatTemplate(source.tokenizer, data.chat_template, data.chat_template_kwargs)
    for place in range(len(source.adapter_folders)):
        yield partial(source.require_adapter, place)
    yield partial(without_contained, source.adapter_folders)
    yield lambda: source.projector_file
    yield lambda: data.features and data.features.width
    for sources in data.sources.values():
        for rows in sources:
            yield partial(open_source, rows, cache_dir=data.cache_dir)
    if ckpt_path is not None and ckpt_path not in ("last", "best"):
        yield partial(require, Path(ckpt_path).expanduser().exists(), f"there is no checkpoint {ckpt_path}")
    yield partial(check_ahead, config.export, config.model.tuning)
    yield partial(check_merge_into, config.export.merge_into, source, config.model.tuning)
    yield config.tracking.check
    for conflict in _conflicts(config):
        yield partial(require, False, conflict)


def _conflicts(config: RunConfig) -> Iterator[str]:
    trainer = config.trainer
    interval = trainer["val_check_interval"]
    if isinstance(interval, int) and interval > 1 and trainer["check_val_every_n_epoch"] is not None:
        yield "set validation.every_n_steps, and not trainer.val_check_interval"
    every = config.validation.every_n_steps
    if every and interval not in (None, 1.0, every):
        yield f"validation.every_n_steps is {every}, but trainer.val_check_interval is {interval}; set only the first"
    if every and trainer["check_val_every_n_epoch"] not in (None, 1):
        yield "set validation.every_n_steps or trainer.check_val_every_n_epoch, not both"
    if trainer["logger"] is False and (config.tracking.trackers or config.tracking.csv):
        yield "tracking is configured, but trainer.logger is false"
    if config.checkpoint.every_n_steps and not trainer.saves_checkpoints:
        yield "checkpoint.every_n_steps is set, but checkpointing is disabled"
    if config.export.checkpoint == "best" and not (trainer.saves_checkpoints and config.checkpoint.best):
        yield "export.checkpoint is best, but that checkpoint is switched off"
