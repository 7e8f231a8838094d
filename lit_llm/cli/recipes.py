"""`lit-llm recipes`."""

import argparse
from pathlib import Path

from lit_llm.errors import require


def recipes(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-llm recipes", description="List the shipped configs, or print one.")
    parser.add_argument("name", nargs="?", help="the recipe to print")
    name, files = parser.parse_args(arguments).name, shipped()
    if name is not None:
        name = name.removesuffix(".yaml")
        require(name in files, f'there is no recipe "{name}"; the recipes are {", ".join(files)}')
        print(files[name].read_text(encoding="utf-8"), end="")
        return
    width = max(map(len, files)) + 2
    for name, file in files.items():
        summary = file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{width}}{summary}")
    print("\nTo use one:  lit-llm recipes NAME > my.yaml && lit-llm fit --config my.yaml")


def shipped() -> dict[str, Path]:
    """The recipes by name. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return dict(sorted((file.relative_to(folder).with_suffix("").as_posix(), file) for file in folder.rglob("*.yaml")))
