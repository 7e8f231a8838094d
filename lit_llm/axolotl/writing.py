"""A conversion as YAML, with a comment for each of Axolotl's keys."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from lit_llm import terminal
from lit_llm.axolotl.conversion import Conversion, Translated

_WIDTH = 120
_ORDER = ("seed_everything", "ckpt_path", "model", "data", "validation", "checkpoint", "export", "tracking", "ray")
_CLASSES = ("model", "model.tuning", "data", "trainer.strategy")  # whose settings go under `init_args`


class _OneLineDumper(yaml.SafeDumper):
    """Keeps a value on one line, so that a comment can follow it."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isprintable() else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_OneLineDumper.add_representer(str, _OneLineDumper.represent_str)


def lines_of(sentences: dict[str, list[str]]) -> list[str]:
    """Each sentence after its keys, on one line whatever the config's texts hold."""
    lines = (f"{_listed(keys)}: {sentence}" if keys else sentence for sentence, keys in sentences.items())
    return [_on_one_line(line) for line in lines]


def config_text(conversion: Conversion, name: str) -> str:
    lines = [f"# Converted from Axolotl's {_on_one_line(name)}. After each setting stand the keys that it comes from."]
    lines += _comment("Different from Axolotl", conversion.differences)
    lines += ["", *_yaml_lines(_nested(conversion.settings), ""), ""]
    lines += _comment("Not needed", conversion.not_needed)[1:]
    return "\n".join(lines).rstrip() + "\n"


def _comment(title: str, sentences: dict[str, list[str]]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, initial_indent="# - ", subsequent_indent="#   ", break_long_words=False, break_on_hyphens=False
    )
    lines = [wrapped for line in lines_of(sentences) for wrapped in wrapper.wrap(line)]
    return ["#", f"# {title}:", *lines] if lines else []


def _nested(settings: dict[str, Translated]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for setting, translated in sorted(settings.items(), key=lambda item: item[0] != "model.class_path"):
        *groups, key = setting.split(".")
        place = tree
        for depth, group in enumerate(groups, start=1):
            place = place.setdefault(group, {})
            is_own_class = depth == len(groups) and key == "class_path"
            if ".".join(groups[:depth]) in _CLASSES and not is_own_class:
                place = place.setdefault("init_args", {})
        place[key] = translated
    return {group: tree[group] for group in (*_ORDER, "trainer") if group in tree}


def _yaml_lines(tree: dict[str, Any], indent: str) -> Iterator[str]:
    for key, node in tree.items():
        if isinstance(node, dict):
            yield f"{indent}{key}:"
            yield from _yaml_lines(node, indent + "  ")
        elif key in ("sources", "val_sources"):
            yield f"{indent}{key}:{_origin(node)}"
            yield from (f"{indent}  - {_flow(source.value)}{_origin(source)}" for source in node.value)
        else:
            yield f"{indent}{key}: {_flow(node.value)}{_origin(node)}"


def _flow(value: Any) -> str:
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": math.inf}
    return yaml.dump([value], Dumper=_OneLineDumper, **options).strip()[1:-1]


def _origin(translated: Translated) -> str:
    return f"  # {_listed(translated.keys)}" if translated.keys else ""


def _listed(keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(keys))


def _on_one_line(text: str) -> str:
    return terminal.visible(" ".join(text.split()))
