"""Print the reference of settings, from the signatures and docstrings that also give `--help`.

python scripts/reference.py > docs/reference.md
"""

from collections.abc import Iterator

from lit_llm.cli.settings import SECTIONS, settings_of

OPENING = """# Reference of settings

A setting has one name in a config, on the command line and in Python: `model: {init_args: {optimizer: {lr: 1.0e-4}}}`,
`--model.optimizer.lr 1e-4` and `SFTModule(..., optimizer={"lr": 1e-4})`. `trainer` takes Lightning's own arguments.
`scripts/reference.py` writes this page from the code."""


def rows(kind: type) -> Iterator[str]:
    for name, default, meaning in settings_of(kind):
        yield f"| `{name}` | {f'`{default}`' if default else ''} | {meaning} |"


def page() -> str:
    head = "| setting | default | meaning |", "| --- | --- | --- |"
    return "\n\n".join(
        [OPENING, *("\n".join([f"## {title}\n", *head, *rows(kind)]) for title, kind in SECTIONS.items())]
    )


if __name__ == "__main__":
    print(page())
