"""Every setting with its default and meaning, from the signatures and docstrings, for `--help-all` and the docs."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

from docstring_parser import parse

import lit_llm
from lit_llm.cli.groups import OWN_GROUPS
from lit_llm.model.projector import ProjectorOptions

SECTIONS: dict[str, type] = {
    "model: every module": lit_llm.SFTModule,
    "model: DPOModule": lit_llm.DPOModule,
    "model: KTOModule": lit_llm.KTOModule,
    "model: DistillModule": lit_llm.DistillModule,
    "model.tuning: LoRA": lit_llm.LoRA,
    "model.tuning: Rotation": lit_llm.Rotation,
    "model.optimizer": lit_llm.OptimizerOptions,
    "model.schedule": lit_llm.ScheduleOptions,
    "model.projector": ProjectorOptions,
    "data: SFTData and PreferenceData": lit_llm.SFTData,
    "data: FeedbackData": lit_llm.FeedbackData,
    "data: a source": lit_llm.Source,
    "data.loader": lit_llm.LoaderOptions,
    **OWN_GROUPS,
    "trainer.strategy: DDP": lit_llm.DDP,
    "trainer.strategy: FSDP": lit_llm.FSDP,
    "trainer.strategy: ZeRO": lit_llm.ZeRO,
    "trainer.strategy: ModelParallel": lit_llm.ModelParallel,
}


class Setting(NamedTuple):
    name: str
    default: str  # empty if there is none
    meaning: str


def settings_of(kind: type) -> Iterator[Setting]:
    texts = (kind.__doc__, kind.__init__.__doc__)  # type: ignore[misc]
    meanings = {one.arg_name: one.description or "" for text in texts for one in parse(text or "").params}
    if issubclass(kind, dict):
        defaults = dict.fromkeys(kind.__annotations__)
    else:
        parameters = inspect.signature(kind.__init__).parameters
        defaults = {name: one.default for name, one in parameters.items() if name not in ("self", "kwargs")}
    for name, default in defaults.items():
        text = str(default).lower() if isinstance(default, bool) else str(default)
        has_none = default in (None, inspect.Parameter.empty) or text == "<factory>"
        yield Setting(name, "" if has_none else text, " ".join(meanings[name].split()))
