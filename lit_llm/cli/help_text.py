"""The help of the commands that take a config: the settings that most runs need, or all of them."""

import argparse
import re
import textwrap
from collections.abc import Iterable

import lightning as L
from jsonargparse import DefaultHelpFormatter

from lit_llm.cli.groups import GROUPS
from lit_llm.cli.settings import SECTIONS, Setting, settings_of
from lit_llm.run.trainer import TRAINER_DEFAULTS
from lit_llm.run.trainer_support import HONOURED

_WIDTH = 100
_COLUMN = 36

# Each option has an example, which a test parses.
USUAL = {
    "The model": [
        ("--model.pretrained owner/name", "a hub name or a folder (required)"),
        ("--model.tuning LoRA", "which weights train: Full (the default), LoRA or Rotation"),
        ("--model.tuning.r 16", "LoRA's rank"),
        ("--model.tuning.quantize int4", "QLoRA"),
        ("--model.optimizer.lr 2e-4", "the peak learning rate; by default it suits the tuning"),
        ("--model.schedule.warmup_ratio 0.1", "the share of the steps that warm up"),
        ("--model.gradient_checkpointing true", "less memory, for more time"),
    ],
    "The data": [
        ("--data.sources chats.jsonl", "a file, glob, folder or hub data set (required)"),
        ("--data.system_prompt prompt.txt", "text or a file, for rows that have no system message"),
        ("--data.holdout 0.1", "a share or a count of the rows, to validate on"),
        ("--data.val_sources val.jsonl", "or validation rows of their own"),
        ("--data.chat_template chatml", "a shipped name or a file; by default the model's own"),
        ("--data.max_length 1024", "most tokens in a row; 2,048 by default"),
        ("--data.global_batch_size 32", "rows in an optimizer step, over all devices; 16 by default"),
        ("--data.micro_batch_tokens 2048", "lower it if memory runs out; the result stays the same"),
    ],
    "The run": [
        ("--trainer.max_epochs 3", "1 by default"),
        ("--trainer.max_steps 500", "or a number of optimizer steps"),
        ("--trainer.default_root_dir runs/a", "the run folder; by default a new one under runs/"),
        ("--trainer.devices 2", "how many; by default all GPUs"),
        ("--trainer.strategy fsdp", "ddp, fsdp, zero2 or zero3"),
        ("--trainer.precision bf16-mixed", "by default it suits the device"),
        ("--validation.every_n_steps 100", "by default after each epoch"),
        ("--validation.metrics [exact_match]", "answer the validation rows; the best checkpoint follows this"),
        ("--checkpoint.every_n_steps 100", "by default only at the end"),
        ("--ckpt_path last", "resume, from a checkpoint or the run folder's last or best"),
        ("--tracking.wandb true", "beside TensorBoard; also trackio, swanlab and csv"),
        ("--export.hub_repo owner/name", "upload the result, privately"),
        ("--seed_everything 7", "the seed of every random choice"),
    ],
}
_EXAMPLES = """\
A spreadsheet, with columns joined into the prompt:
  --data.sources '{path: a.csv, columns: {prompt: "{Subject}: {Message}", completion: Team}}'
Preference pairs, by DPO or with --model.loss orpo by ORPO (put these two first):
  --model DPOModule --data PreferenceData
Answers that are labelled good or bad, by KTO:
  --model KTOModule --data FeedbackData
Learning from a larger model with the same tokenizer:
  --model DistillModule --model.teacher NAME"""
_CONFIGS = [
    ("--config my.yaml", "settings from a file; `lit-llm recipes` has examples"),
    ("--print_config", "print every setting as YAML, and stop"),
]
_MORE = [
    ("--help-all", "every setting, with its default"),
    ("--model.help DPOModule", "one class's settings, with their types; likewise --data.help"),
]
_SHARED = {"help", "config", "print_config", "print_shtab", "seed_everything", "ckpt_path", "model", "data", *GROUPS}


def formatter(description: str, lists_all: bool) -> type[DefaultHelpFormatter]:
    """A formatter for the command's parser. Of that parser's options, it takes only the command's own."""

    class ConfigHelp(DefaultHelpFormatter):
        def __init__(self, prog: str) -> None:
            super().__init__(prog)
            self.usage = f"usage: {prog} [--config FILE ...] [--SETTING VALUE ...]"
            self.own: list[tuple[str, str]] = []

        def add_argument(self, action: argparse.Action) -> None:
            if action.dest.partition(".")[0] not in _SHARED and action.help != argparse.SUPPRESS:
                value = "" if action.nargs == 0 else f" {action.dest.upper()}"
                self.own.append((action.option_strings[0] + value, action.help or ""))

        def format_help(self) -> str:
            parts = [self.usage, f"{description}\nA later config or setting overrides an earlier one."]
            parts.append(_table("Options", [*_CONFIGS, *self.own]))
            if lists_all:
                parts += _all_settings()
            else:
                parts += [*(_table(title, rows) for title, rows in USUAL.items()), _EXAMPLES, _table("More", _MORE)]
            return "\n\n".join(parts) + "\n"

    return ConfigHelp


def _all_settings() -> list[str]:
    sections = {title: list(settings_of(kind)) for title, kind in SECTIONS.items()}
    sections["trainer: Lightning's own arguments"] = [
        _in_brief(setting) for setting in settings_of(L.Trainer) if setting.name in HONOURED
    ]
    tables = [_table("The run", [row for row in USUAL["The run"] if "." not in row[0]])]
    for title, settings in sections.items():
        # A source's keys stand inside the value of `sources`.
        prefix = "" if title.endswith("a source") else f"--{title.partition(':')[0]}."
        rows = [
            (prefix + name, f"{meaning} [{default}]" if default else meaning) for name, default, meaning in settings
        ]
        tables.append(_table(title, rows))
    return tables


def _in_brief(setting: Setting) -> Setting:
    """The first sentence of Lightning's text, and our default."""
    sentence = re.split(r"(?<=[a-z)`]\.) (?=[A-Z])", setting.meaning)[0].replace("``", "`")
    return Setting(setting.name, str(TRAINER_DEFAULTS.get(setting.name, setting.default)), sentence)


def _table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = [f"{title}:"]
    indent = " " * (_COLUMN + 3)
    for option, meaning in rows:
        start = f"  {option:<{_COLUMN}} "
        lines += textwrap.wrap(meaning, _WIDTH, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(lines)
