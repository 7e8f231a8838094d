"""Reads the config that `fit`, `validate`, `test` and `preview` share, and builds the module and data from it."""

import argparse
import json
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lit_llm
from lit_llm.cli import help_text
from lit_llm.cli.config_files import names_model_and_data, require_nothing_lost
from lit_llm.cli.groups import GROUPS, OWN_GROUPS, not_a_group
from lit_llm.cli.main import COMMANDS
from lit_llm.cli.parse_errors import shortened
from lit_llm.compat.jsonargparse import prefer_int
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import UserError, require
from lit_llm.quiet import quiet_libraries
from lit_llm.run.run import Run
from lit_llm.run.trainer import TRAINER_DEFAULTS
from lit_llm.run_folder import RunFolder
from lit_llm.seeds import DEFAULT_SEED, check_seed
from lit_llm.training.module import PostTrainingModule

# Given as arguments, since jsonargparse leaks the defaults of a default class into whichever class replaces it.
_DEFAULT_CLASSES = ["--model=SFTModule", "--data=SFTData"]
_FREE_TEXT = re.compile(r"--data\.(?:init_args\.)?(system_prompt|chat_template)(?:=(.*))?", re.DOTALL)


class CommandLine(LightningCLI):
    """A parsed command. Its `Run` makes the Trainer."""

    model: PostTrainingModule
    datamodule: PostTrainingData

    def __init__(
        self, command: str, arguments: list[str], add_own: Callable[[LightningArgumentParser], None] | None = None
    ) -> None:
        quiet_libraries()
        for name in lit_llm.__all__:
            getattr(lit_llm, name)  # a config can give a class by its bare name once it is imported
        self._add_own = add_own
        super().__init__(
            PostTrainingModule,
            PostTrainingData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=DEFAULT_SEED,
            parser_kwargs={
                "prog": f"lit-llm {command}",
                "description": COMMANDS[command][1],
                "exit_on_error": False,
                "allow_abbrev": False,
            },
            args=[*_DEFAULT_CLASSES, *_saved_config(command, arguments), *_with_text_kept(arguments)],
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint, or the run folder's `last` or `best`.")
        for name, options in OWN_GROUPS.items():
            parser.add_class_arguments(options, name)
        prefer_int(parser)
        if self._add_own:
            self._add_own(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if {"-h", "--help", "--help-all"} & set(args):
            parser.formatter_class = help_text.formatter(parser.description or "", lists_all="--help-all" in args)
            parser.print_help()
            parser.exit()
        require_nothing_lost(args)
        try:
            self.config = parser.parse_args(args)
        except argparse.ArgumentError as error:
            raise UserError(shortened(str(error), args)) from error
        except UnicodeDecodeError as error:
            raise UserError("a --config is not UTF-8 text; save it as UTF-8") from error
        for name in GROUPS:  # a config that is no file has not been looked at yet
            require(isinstance(self.config[name], argparse.Namespace), not_a_group(name))
        check_seed(self.config.seed_everything or 0)

    def instantiate_classes(self) -> None:
        strategy = self.config.trainer.strategy
        if getattr(strategy, "class_path", "").startswith("lit_llm."):
            # Tried out here, since of a union's errors jsonargparse would keep only "this is no text".
            pkgutil.resolve_name(strategy.class_path)(**strategy.get("init_args", {}))
        try:
            self.config_init = self.parser.instantiate(self.config)
        except (ValueError, argparse.ArgumentError) as error:
            raise _own_cause(error) or UserError(shortened(str(error), [])) from error
        self.model = self.config_init.model
        self.datamodule = self.config_init.data

    def run(self) -> Run:
        built = self.config_init
        groups = {name: built[name] for name in OWN_GROUPS}
        return Run(self.model, self.datamodule, trainer=vars(built.trainer), as_given=self.as_given(), **groups)

    def as_given(self) -> dict[str, Any]:
        """The whole config, secrets included, without the options that are one command's own."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        return {key: value for key, value in config.items() if key not in ("dry_run", "device_memory", "gpu")}


def _with_text_kept(arguments: list[str]) -> list[str]:
    """jsonargparse reads an option of a class as YAML, so `Task: route it` would become a mapping. JSON stays text."""
    kept = []
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        option = _FREE_TEXT.fullmatch(argument)
        if option and (option[2] is not None or (rest and not re.match(r"--\w", rest[0]))):
            text = rest.pop(0) if option[2] is None else option[2]
            value = None if text == "null" else text
            argument = "--data=" + json.dumps({"init_args": {option[1]: value}}, ensure_ascii=False)
        kept.append(argument)
    return kept


def _saved_config(command: str, arguments: list[str]) -> list[str]:
    """A checkpoint brings its run's config, unless the command stands by itself."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--ckpt_path", nargs="?")
    finder.add_argument("--trainer.default_root_dir", nargs="?", dest="root")
    found, _ = finder.parse_known_args(arguments)
    if not found.ckpt_path or names_model_and_data(arguments, trains=command in ("fit", "check")):
        return []
    folder = (
        RunFolder(Path(found.root or ".").expanduser())
        if found.ckpt_path in ("last", "best")
        else RunFolder.around(Path(found.ckpt_path).expanduser())
    )
    return [f"--config={folder.config}", f"--trainer.default_root_dir={folder.path}"] if folder.config.is_file() else []


def _own_cause(error: BaseException | None) -> UserError | None:
    """jsonargparse wraps what a constructor raises in several layers of its own."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error
