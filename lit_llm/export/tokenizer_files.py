"""An export's tokenizer: the files that it was published with, and in them the tokens and template of the run."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lit_llm import terminal
from lit_llm.export.configs import read_json, write_json
from lit_llm.policy import Chat

_TEMPLATE_FILE = "chat_template.jinja"
_OTHER_TEMPLATES = "additional_chat_templates"
_PATTERNS = (
    *("tokenizer*", "tokenization_*.py", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", _TEMPLATE_FILE, f"{_OTHER_TEMPLATES}/*"),
)


def is_tokenizer_file(name: str) -> bool:
    return any(Path(name).match(pattern) for pattern in _PATTERNS)


def save_tokenizer(
    tokenizer: PreTrainedTokenizerBase, chat: Chat | None, folder: Path, origin: Path | None = None, trust: bool = False
) -> None:
    """`origin` has the published files. Where they cannot be made to give `tokenizer`, transformers writes new ones."""
    of_the_base = _written_template(folder)  # its processor's files have that one, wherever the tokenizer is from
    _remove_files(folder)
    if origin:
        for file in _files_in(origin):
            (folder / file.relative_to(origin)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / file.relative_to(origin))
    saved = _loaded(folder, trust) if origin else None
    if saved and _identity(saved) != _identity(tokenizer) and (folder / "tokenizer.json").is_file():
        _add_tokens(tokenizer, saved, folder)
        saved = _loaded(folder, trust)
    if saved is None or _identity(saved) != _identity(tokenizer):
        if saved is not None:
            terminal.warn("the tokenizer's files are written anew, in the form of transformers 5, which 4 may not read")
        _remove_files(folder)
        tokenizer.save_pretrained(folder)
        saved = tokenizer
    template = chat.template if chat and chat.template is not None else tokenizer.chat_template
    if isinstance(template, str) and (template != saved.chat_template or of_the_base not in (None, template)):
        _set_template(template, folder)


def _written_template(folder: Path) -> str | None:
    if (folder / _TEMPLATE_FILE).is_file():
        return (folder / _TEMPLATE_FILE).read_text(encoding="utf-8")
    template = _read_if_there(folder / "tokenizer_config.json").get("chat_template")
    return template if isinstance(template, str) else None


def _files_in(folder: Path) -> set[Path]:
    return {file for pattern in _PATTERNS for file in folder.glob(pattern) if file.is_file()}


def _remove_files(folder: Path) -> None:
    for file in _files_in(folder):
        file.unlink()


def _loaded(folder: Path, trust: bool) -> PreTrainedTokenizerBase | None:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    except Exception:  # files that are no tokenizer's fail in many ways
        return None


def _identity(tokenizer: PreTrainedTokenizerBase) -> tuple[Any, ...]:
    """What decides the ids of a text. A call with padding or truncation leaves those two set."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None} if backend else tokenizer.get_vocab()
    return rules, tokenizer.special_tokens_map


def _add_tokens(tokenizer: PreTrainedTokenizerBase, saved: PreTrainedTokenizerBase, folder: Path) -> None:
    """Each file that lists added tokens gets the new ones, in the shape that it has."""
    added = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    known = saved.added_tokens_decoder
    new = [token for token in added if token["id"] not in known or known[token["id"]].special != token["special"]]
    roles = {role: token for role, token in tokenizer.special_tokens_map.items() if token != getattr(saved, role, None)}

    write_json(read_json(folder / "tokenizer.json") | {"added_tokens": added}, folder / "tokenizer.json")
    config = _read_if_there(folder / "tokenizer_config.json") | roles
    if "added_tokens_decoder" in config:
        for token in new:
            config["added_tokens_decoder"][str(token["id"])] = {key: token[key] for key in token if key != "id"}
    write_json(config, folder / "tokenizer_config.json")
    if (folder / "special_tokens_map.json").is_file():
        write_json(read_json(folder / "special_tokens_map.json") | roles, folder / "special_tokens_map.json")
    # llama.cpp's converter reads this file beside a SentencePiece model.
    if new and ((folder / "added_tokens.json").is_file() or (folder / "tokenizer.model").is_file()):
        ids = {token["content"]: token["id"] for token in new if token["id"] >= saved.vocab_size}
        write_json(_read_if_there(folder / "added_tokens.json") | ids, folder / "added_tokens.json")


def _set_template(template: str, folder: Path) -> None:
    """Readers differ in where they look first, so no file may keep the old one."""
    (folder / _TEMPLATE_FILE).write_text(template, encoding="utf-8", newline="")
    shutil.rmtree(folder / _OTHER_TEMPLATES, ignore_errors=True)
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        values = _read_if_there(folder / name)
        if "chat_template" in values:
            write_json(values | {"chat_template": template}, folder / name)


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
