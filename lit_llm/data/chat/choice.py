"""From a user's `chat_template` and `chat_template_kwargs` to one Jinja text."""

import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from transformers import PreTrainedTokenizerBase

from lit_llm.compat.chat_templates import compiled
from lit_llm.data.token_ids import opening_ids
from lit_llm.errors import UserError

SHIPPED = ("alpaca", "chatml", "vicuna_v1", "none", "chatml_tools")
SET_PER_ROW = {"messages", "tools", "add_generation_prompt", "strftime_now"}


def choose(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> tuple[str, str]:
    """The template's name for reports, and its Jinja."""
    if choice is None:
        return "the model's own", _own(tokenizer.chat_template)
    if choice in SHIPPED:
        text = (files(__package__) / "templates" / f"{choice}.jinja").read_text(encoding="utf-8")
        # Most tokenizers name a BOS token, but only some models expect one. Vicuna's format always has it.
        return choice, "{{- bos_token -}}\n" + text if opening_ids(tokenizer) and choice != "vicuna_v1" else text
    if _is_jinja(choice):
        return "the given Jinja text", choice
    return Path(choice).name, _read(choice)


def variables(name: str, text: str) -> set[str]:
    """The names that the template reads."""
    try:
        tree = compiled(text).environment.parse(text)
    except TemplateSyntaxError as error:
        raise UserError(f"chat template ({name}), line {error.lineno}: this is not valid Jinja: {error}") from None
    return {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}


def with_defaults(name: str, text: str, kwargs: Mapping[str, Any], special_tokens: Mapping[str, Any]) -> str:
    """The template with `kwargs` written into it, so that an export needs no arguments to prompt as it was trained."""
    read = variables(name, text)
    lines = []
    for key in sorted(kwargs):
        if key in SET_PER_ROW:
            raise UserError(f"chat_template_kwargs cannot set {key!r}, which is set for each row; remove it")
        if key not in read:
            raise UserError(
                f"chat_template_kwargs sets {key!r}, which the chat template ({name}) never reads; "
                "check its spelling, or remove it"
            )
        literal = repr(json.loads(json.dumps(kwargs[key], default=str)))
        assignment = f"{{% set {key} = {literal} %}}"
        # transformers always defines the special tokens, so a mere default would never apply to them.
        unset = "true" if key in special_tokens else f"{key} is not defined or {key} is none"
        lines.append(f"{{% if {unset} %}}{assignment}{{% endif %}}\n")
    return "".join(lines) + text


def _own(template: str | dict[str, str]) -> str:
    if isinstance(template, str):
        return template
    if "default" not in template:
        raise UserError(
            f"the tokenizer has the chat templates {', '.join(sorted(template))}, but no default; "
            "set chat_template to the file of the one to use"
        )
    if "tool_use" not in template:
        return template["default"]
    # One text that chooses as transformers does. Jinja drops the last newline of a whole template only.
    with_tools = template["tool_use"].removesuffix("\n")
    without = template["default"].removesuffix("\n")
    return f"{{% if tools is not none %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(choice: str) -> str:
    try:
        text = Path(choice).expanduser().read_text(encoding="utf-8-sig")
        if choice.endswith(".json"):
            text = json.loads(text)["chat_template"]
    except OSError as error:
        raise UserError(
            f"chat_template {choice!r} is not one of {', '.join(SHIPPED)}, nor Jinja text, "
            f"nor a file that can be read ({error.strerror})"
        ) from None
    except (ValueError, LookupError, TypeError):
        text = None
    if not isinstance(text, str) or not _is_jinja(text):
        raise UserError(
            f"{choice} holds no chat template; give a UTF-8 file of Jinja, or JSON with the key 'chat_template'"
        )
    return text
