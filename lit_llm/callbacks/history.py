"""Remembers what an export says about its run, and the rows that it is checked on."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning as L

from lit_llm.callbacks.module_view import ModuleView, view_of
from lit_llm.checkpoint.format import HISTORY_KEY, as_plain_data
from lit_llm.checkpoint.history import Curve, RunHistory, UsedSource
from lit_llm.data.prepared import Prepared
from lit_llm.data.reading.sources import is_hub_name

_ROWS = 3
_HEAD_TOKENS = 32
_TAIL_TOKENS = 128


class History(L.Callback):
    """Keeps the curves, settings and data of a run in its checkpoints, for the model card and the export's check."""

    def __init__(self) -> None:
        self.load_state_dict({})
        self.coming_changes: list[str] = []  # those of a resume, until it has taken a step

    @property
    def state_key(self) -> str:
        return HISTORY_KEY

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.coming_changes = []
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint is restored after this
            self.load_state_dict({})

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._is_current = False
        if self.state.step is None:
            self._describe(trainer, view_of(pl_module))

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        # A resumed run's settings have a part in the model only once it has taken a step with them.
        if not self._is_current:
            self._describe(trainer, view_of(pl_module))
        self.state.changes += self.coming_changes
        self.coming_changes = []
        self.state.step = trainer.global_step
        self._record(trainer, "train/")

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        is_whole = not trainer.sanity_checking or trainer.num_sanity_val_steps == math.inf
        if trainer.state.fn == "fit" and is_whole:
            self._record(trainer, "val/")

    def state_dict(self) -> dict[str, Any]:
        return self.state.to_stored()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._is_current = False  # a sharding strategy restores a checkpoint after `on_fit_start`
        self.state = RunHistory.from_stored(state_dict)

    def _describe(self, trainer: L.Trainer, module: ModuleView) -> None:
        prepared = module.data.prepared
        paths = [source["path"] for source in module.data.sources["train"] if isinstance(source["path"], str)]
        self.state.settings = as_plain_data(result_settings(trainer, module))
        self.state.data = _parts(prepared)
        self.state.hub_datasets = sorted({path for path in paths if is_hub_name(path) and not Path(path).exists()})
        self.state.dropped = dict(prepared.row_counts.dropped)
        self.state.rows = _sample_rows(prepared)
        self._is_current = True

    def _record(self, trainer: L.Trainer, prefix: str) -> None:
        for logged_as, logged in trainer.callback_metrics.items():
            # fp16 skips steps whose gradient norm is infinite, and one of those would spoil a mean for good.
            if logged_as.startswith(prefix) and math.isfinite(value := float(logged)):
                tag = _without_folders(logged_as, self.state.data)
                self.state.curves.setdefault(tag, Curve()).add(trainer.global_step, value)
                self.state.last[tag] = trainer.global_step, value


def result_settings(trainer: L.Trainer, module: ModuleView) -> dict[str, Any]:
    """What decides the result. Each is named here, so that nothing private comes along."""
    settings = module.settings
    data = module.data
    template = data.prepared.template
    size = "global_batch_tokens" if data.global_batch_tokens else "global_batch_size"
    optimization: dict[str, Any] = {"optimizer": "the module's own"}
    if module.follows_schedule:
        optimizer = asdict(settings.optimizer) | {"lr": settings.lr}
        optimization = {"optimizer": optimizer, "schedule": asdict(settings.schedule)}
    return {
        "module": settings.module_name,
        **module.objective_settings,
        **optimization,
        size: getattr(data, size),
        "steps_per_epoch": data.plan.steps_per_epoch,
        "max_length": data.prepared.encoder.max_length,
        "score": data.prepared.encoder.score,
        "chat_template": template.name if template else None,
        "chat_template_kwargs": data.chat_template_kwargs,
        **({"system_prompt": data.system_prompt} if data.system_prompt else {}),
        "gradient_clip_val": trainer.gradient_clip_val,
        "precision": trainer.precision,
        "devices": trainer.world_size,
        "seed": data.seed,
    }


def _parts(prepared: Prepared) -> list[UsedSource]:
    return [
        UsedSource(
            name=part.name,
            split=use,
            format=part.corpus.summary.format,
            rows=part.rows,
            weight=float(part.weight),
        )
        for use, split in prepared.splits.items()
        for part in split.parts
    ]


def _sample_rows(prepared: Prepared) -> list[list[int]]:
    """A few sequences from across the data. A long one loses its middle, since its answer is at the end."""
    split = prepared.splits["validation"] or prepared.splits["train"]
    indices = sorted({len(split) * number // _ROWS for number in range(_ROWS)})
    rows = [split[index].sequences[0].ids.tolist() for index in indices]
    return [ids[:_HEAD_TOKENS] + ids[_HEAD_TOKENS:][-_TAIL_TOKENS:] for ids in rows]


def _without_folders(tag: str, parts: list[UsedSource]) -> str:
    """The tag of one source's loss spells its whole path. This gives its number and its file's name instead."""
    if not tag.startswith("val/loss/"):
        return tag
    names = [part.name for part in parts if part.split == "validation"]
    for number, name in enumerate(names, start=1):
        if _words(name) == _words(tag.removeprefix("val/loss/")):
            return f"val/loss/{number}-{'_'.join(_words(Path(name).name))}"
    return tag


def _words(text: str) -> list[str]:
    return re.findall(r"(?:[^\W_]|[.-])+", text)
