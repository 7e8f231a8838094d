"""Print the reference of settings, from the signatures and docstrings that also give `--help`.

python scripts/reference.py > docs/reference.md
"""

import inspect
from collections.abc import Iterator

from docstring_parser import parse

import lit_llm
from lit_llm.cli.groups import OWN_GROUPS
from lit_llm.model.projector import ProjectorOptions

OPENING = """# Reference of settings

A setting has one name in a config, on the command line and in Python: `model: {init_args: {optimizer: {lr: 1.0e-4}}}`,
`--model.optimizer.lr 1e-4` and `SFTModule(..., optimizer={"lr": 1e-4})`. `trainer` takes Lightning's own arguments.
`scripts/reference.py` writes this page from the code."""

GROUPS = {
    "model: every module": lit_llm.SFTModule,
    "model: DPOModule": lit_llm.DPOModule,
    "model.tuning: LoRA": lit_llm.LoRA,
    "model.tuning: Rotation": lit_llm.Rotation,
    "model.optimizer": lit_llm.OptimizerOptions,
    "model.schedule": lit_llm.ScheduleOptions,
    "model.projector": ProjectorOptions,
    "data: SFTData and PreferenceData": lit_llm.SFTData,
    "data: a source": lit_llm.Source,
    "data.loader": lit_llm.LoaderOptions,
    **OWN_GROUPS,
    "trainer.strategy: DDP": lit_llm.DDP,
    "trainer.strategy: FSDP": lit_llm.FSDP,
    "trainer.strategy: ZeRO": lit_llm.ZeRO,
    "trainer.strategy: ModelParallel": lit_llm.ModelParallel,
}


def rows(kind: type) -> Iterator[str]:
    meanings = {
        one.arg_name: one.description
        for text in (kind.__doc__, kind.__init__.__doc__)
        for one in parse(text or "").params
    }
    is_dict = issubclass(kind, dict)
    parameters = {} if is_dict else inspect.signature(kind.__init__).parameters
    for name in kind.__annotations__ if is_dict else [name for name in parameters if name not in ("self", "kwargs")]:
        default = None if is_dict else parameters[name].default
        text = str(default).lower() if isinstance(default, bool) else str(default)
        shown = "" if default in (None, "", inspect.Parameter.empty) or text == "<factory>" else f"`{text}`"
        yield f"| `{name}` | {shown} | {' '.join(meanings[name].split())} |"


def page() -> str:
    head = "| setting | default | meaning |", "| --- | --- | --- |"
    return "\n\n".join([OPENING, *("\n".join([f"## {title}\n", *head, *rows(kind)]) for title, kind in GROUPS.items())])


if __name__ == "__main__":
    print(page())
