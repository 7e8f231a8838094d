"""Finds a config's problems, all at once, without loading any weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lit_llm import terminal
from lit_llm.cli.parsing import CommandLine
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.reading import open_source
from lit_llm.errors import UserError, require
from lit_llm.export.exporting import check_ahead
from lit_llm.model.adapter_merge import check_adapter
from lit_llm.model.loading import MissingWeights, ModelSource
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


def cheap_problems(cli: CommandLine) -> Problems:
    """With every file and model that the config names, and between its groups."""
    problems = Problems()
    for check in _checks(cli):
        with problems.noted():
            check()
    return problems


def require_no_cheap_problem(cli: CommandLine) -> None:
    """Before any other rank is started, too."""
    problems, forecast = cheap_problems(cli), DryRun(cli)
    with problems.noted():
        forecast.require_devices()
    if not problems:
        preflight.check_launch(forecast.trainer_settings, forecast.backend, cli.model)
    require(not problems, str(problems))


def _note_missing_weights(source: ModelSource) -> None:
    """A forecast for another machine needs the config alone."""
    try:
        source.require_weights()
    except MissingWeights as missing:
        terminal.note(f"The forecast needs no weights, but the run will: {missing}")


def _checks(cli: CommandLine) -> Iterator[Callable[[], object]]:
    module, data, options = cli.model, cli.datamodule, cli.config_init
    yield partial(module.accept, data)
    for source in module.model_sources:
        yield partial(_note_missing_weights, source) if cli.config.get("gpu") else source.require_weights
    yield lambda: module.source.config and ChatTemplate(module.tokenizer, data.chat_template, data.chat_template_kwargs)
    for place in range(len(module.source.adapters)):
        yield partial(check_adapter, module.source.adapters, place)
    yield lambda: module.source.projector_file
    if data.features:
        yield lambda: data.features and data.features.width
    for sources in data.sources.values():
        for rows in sources:
            yield partial(open_source, rows, cache_dir=data.cache_dir)
    if options.ckpt_path not in (None, "last", "best"):
        yield partial(
            require, Path(options.ckpt_path).expanduser().exists(), f"there is no checkpoint {options.ckpt_path}"
        )
    yield partial(check_ahead, options.export, module.tuning)
    yield options.tracking.check
    interval = options.trainer.val_check_interval
    is_steps = isinstance(interval, int) and options.trainer.check_val_every_n_epoch is not None and interval > 1
    yield partial(require, not is_steps, "set validation.every_n_steps, and not trainer.val_check_interval")
    is_muted = options.trainer.logger is False and (options.tracking.trackers or options.tracking.csv)
    yield partial(require, not is_muted, "tracking is configured, but trainer.logger is false")
    saves, wants_best = options.trainer.enable_checkpointing is not False, options.export.checkpoint == "best"
    yield partial(
        require,
        saves or not options.checkpoint.every_n_steps,
        "checkpoint.every_n_steps is set, but checkpointing is disabled",
    )
    yield partial(
        require,
        (saves and options.checkpoint.best) or not wants_best,
        "export.checkpoint is best, but that checkpoint is switched off",
    )
