"""Keeps access tokens out of what is saved, logged or shown."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_VARIABLES = (
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_API_KEY",
    "SWANLAB_API_KEY",
    "TRACKIO_WRITE_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
_MIN_SECRET_LENGTH = 8  # a shorter value would match ordinary text

# Most names that end in "token" belong to a tokenizer, so the names of credentials are listed.
_NAME = (
    r"(?:[\w-]*[_-])?"
    r"(?:(?:hf|hub|api|access|auth|write|bearer|session|security|refresh|private|tracking)[_-]?token"
    r"|(?:api|access|secret|private|account)[_-]?key|secret|password|passwd|authorization|credential|webhook_url)"
    r"|token"
)
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_SECRET_PARAMETER = re.compile(rf"{_NAME}|key|sig|(?:[\w-]*-)?signature", re.IGNORECASE)
# The keys in these groups are the names of a user's columns and variables.
_DATA_GROUPS = ("columns", "exclude_if", "chat_template_kwargs")

_HUB_TOKEN = re.compile(r"(?<![A-Za-z0-9])hf_(?:(?:oauth|jwt)_[\w.-]+|[A-Za-z0-9]{16,})")
_URL = re.compile(r"""(?<!\w)(?P<scheme>\w+://)(?P<user>[^\s/?#"']*@)?(?P<rest>[^\s"'<>]*)""")
_BEARER = re.compile(r"\b(Bearer )[\w.~+/=-]{8,}")
_OPTION = re.compile(rf"(--(?:\w+\.)*(?:{_NAME}) +)(?!-)\S+", re.IGNORECASE)
_SETTING = re.compile(
    rf"""((?<![\w-])(?:--)?(?:{_NAME})["']?(?:=|: *))(?:"[^"\n]*"|'[^'\n]*'|(?:Bearer |Basic )?[^\s,&}})\]"']+)""",
    re.IGNORECASE,
)


def scrub_config(config: Any) -> Any:
    """A copy of `config` with its credentials left out, so that a run from it takes them from the environment."""
    return _scrubbed(config, keys_are_settings=True)


def scrub_text(text: str, config: Any = None) -> str:
    """`text` with `***` for whatever looks like a credential, and for those in the environment and in `config`."""
    text = _URL.sub(_masked_url, _without_tokens(text, *_credentials(config)))
    for pattern in (_OPTION, _SETTING, _BEARER):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def _scrubbed(value: Any, keys_are_settings: bool) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _scrubbed(item, keys_are_settings and key not in _DATA_GROUPS)
            for key, item in value.items()
            if not (keys_are_settings and _is_credential(key, item))
        }
    if isinstance(value, list | tuple):
        return [_scrubbed(item, keys_are_settings) for item in value]
    return _without_tokens(_URL.sub(_bare_url, value)) if isinstance(value, str) else value


def _is_credential(key: object, value: object) -> bool:
    # `token: true` is a switch, but a password may be all digits.
    return type(value) in (str, int) and bool(_SECRET_NAME.fullmatch(str(key)))


def _credentials(config: Any) -> Iterator[str]:
    if isinstance(config, Mapping):
        for key, value in config.items():
            yield from [str(value)] if _is_credential(key, value) else _credentials(value)
    elif isinstance(config, list | tuple):
        for value in config:
            yield from _credentials(value)


def _without_tokens(text: str, *known: str) -> str:
    values = [*known, *(os.environ.get(name, "").strip() for name in _SECRET_VARIABLES)]
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, HIDDEN)
    return _HUB_TOKEN.sub(HIDDEN, text)


def _bare_url(url: re.Match[str]) -> str:
    address, mark, query = url["rest"].partition("?")
    kept = [pair for pair in query.split("&") if not _is_secret_parameter(pair)]
    user = "" if _has_login(url) else url["user"] or ""
    return url["scheme"] + user + address + (mark + "&".join(kept) if kept else "")


def _masked_url(url: re.Match[str]) -> str:
    address, mark, query = url["rest"].partition("?")
    pairs = [f"{pair.partition('=')[0]}={HIDDEN}" if _is_secret_parameter(pair) else pair for pair in query.split("&")]
    user = f"{HIDDEN}@" if _has_login(url) else url["user"] or ""
    return url["scheme"] + user + address + mark + "&".join(pairs)


def _is_secret_parameter(pair: str) -> bool:
    return bool(_SECRET_PARAMETER.fullmatch(pair.partition("=")[0]))


def _has_login(url: re.Match[str]) -> bool:
    """Over HTTP a lone user name is often a token. Elsewhere it is `git@`, or a storage container."""
    return bool(url["user"]) and (":" in url["user"] or url["scheme"].lower().startswith("http"))
