"""Writes a trained model the way that plain transformers loads it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from lit_llm.compat.transformers import fp32_module_patterns, mark_as_edited
from lit_llm.errors import UserError, first_line, require
from lit_llm.model.config import listed_ids
from lit_llm.model.spilling import spill, spill_saved_weights
from lit_llm.model.towers import with_towers
from lit_llm.policy import Chat
from lit_llm.storage import atomically, require_local


def require_vacant(folder: Path, overwrite: bool = False) -> None:
    require_local(folder, "an export's folder")
    is_free = not folder.exists() or (folder.is_dir() and (overwrite or not any(folder.iterdir())))
    require(is_free, f"{folder} exists and is not an empty folder; export to another one")


@contextmanager
def staging_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A temporary folder to write in, which becomes `folder` once all its files are written."""
    require_vacant(folder, overwrite)
    folder = folder.resolve()
    with atomically(folder) as staging:
        staging.mkdir()
        try:
            yield staging
        except Exception as error:
            # On a full disk, tokenizers raises a bare Exception, and safetensors an error of its own.
            if type(error) is not Exception and not isinstance(error, SafetensorError | OSError):
                raise
            raise UserError(f"cannot write {folder}: {first_line(error)}") from error
        _apply_umask(staging)


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: Chat | None, folder: Path) -> None:
    with spill_saved_weights():
        model.save_pretrained(folder)
    save_tokenizer(tokenizer, chat, folder)
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    stops = [*(chat.stop_token_ids if chat else []), tokenizer.eos_token_id, *listed_ids(generation.eos_token_id)]
    stops = list(dict.fromkeys(listed_ids(stops)))
    generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    if tokenizer.pad_token_id is not None:
        generation.pad_token_id = tokenizer.pad_token_id
    mark_as_edited(generation)
    generation.save_pretrained(folder)


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, chat: Chat | None, folder: Path) -> None:
    if chat and chat.template is not None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = chat.template
    tokenizer.save_pretrained(folder)


def cast(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A copy to save, since saving changes a model's config. It shares the weights that have `dtype` already."""
    model = with_towers(model)
    in_fp32 = fp32_module_patterns(model)
    weights = {}
    for name, weight in model.named_parameters():
        stays = weight.dtype == dtype or not weight.is_floating_point() or any(part in name for part in in_fp32)
        weights[id(weight)] = weight if stays else nn.Parameter(spill(weight.detach().to("cpu", dtype)))
    return copy.deepcopy(model, weights)


def _apply_umask(folder: Path) -> None:
    """safetensors lets only the owner read its files. A new folder shows the umask, which has no getter."""
    mode = folder.stat().st_mode
    for path in folder.rglob("*"):
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(mode & (0o7777 if path.is_dir() else 0o666))
