"""Makes users' text fit to publish: without secrets or local paths, and never read as Markdown."""

import re
from pathlib import Path
from typing import Any

from lit_llm.secrets import scrub_config
from lit_llm.terminal import visible

_IN_EVERY_RUN = re.compile(r"model|adapter|earlier|\d")
_WHOLE_PATH = re.compile(r"(?:/|~[\w.-]*/|\.\.?/|[A-Za-z]:[\\/]|\\\\)(?:.*[\\/])?(?=[^\\/]+[\\/]*$)")
_PATH_WITHIN = re.compile(r"(?<![\w./<~-])(?:~?/(?!/)|[A-Za-z]:\\)(?:[^\s\\/]+[\\/])+")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def public(value: Any) -> Any:
    """Plain data with each path cut to its last part, and with no access token and no unset entry."""
    if isinstance(value, dict):
        kept = {key: one for key, one in value.items() if key != "token" and one not in (None, {}, [])}
        return {public(key): public(one) for key, one in kept.items()}
    if isinstance(value, list | tuple):
        return [public(one) for one in value]
    if isinstance(value, str):
        value = scrub_config(value)
        folders = _WHOLE_PATH.match(value)
        if folders and re.search(r"[\\/]", value[1:]):  # `/no_think` is no path
            value = value[folders.end() :].rstrip("\\/")
        return _PATH_WITHIN.sub("", value)
    return value if isinstance(value, int | float | None) else public(str(value))


def folder_name(folder: str) -> str:
    """The folder's name. A name that every run has follows the run's name, as in `sft/adapter`."""
    path = Path(folder).resolve()
    parts = [path.name]
    home = Path.home().resolve()  # its name is the user's, so it is never shown
    while _IN_EVERY_RUN.fullmatch(path.name) and path.parent.name and path.parent != home:
        path = path.parent
        parts.insert(0, path.name)
    return "/".join(parts)


def inline(text: str) -> str:
    """Markdown that shows `text` on one line, in a table's cell too."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(visible(public(text)).split()))


def fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([inline(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
