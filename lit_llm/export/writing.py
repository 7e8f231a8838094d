"""Writes a merged model as its base's own folder, with the trained tensors and the changed settings put in."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from lit_llm import storage, terminal
from lit_llm.errors import UserError, first_line, require
from lit_llm.export.configs import write_config, write_generation_config
from lit_llm.export.tokenizer_files import save_tokenizer
from lit_llm.model.architecture import auto_class, text_model
from lit_llm.model.base_folder import BaseFolder
from lit_llm.model.loading import ModelSource
from lit_llm.model.weight_files import local_folder
from lit_llm.policy import Policy
from lit_llm.storage import atomically, require_local
from lit_llm.terminal import listing


class FlawedExport(UserError):
    """The files are all written, and worth keeping, but they are not what was asked for."""


def require_vacant(folder: Path, overwrite: bool = False) -> None:
    require_local(folder, "an export's folder")
    is_free = not folder.exists() or (folder.is_dir() and (overwrite or not any(folder.iterdir())))
    require(is_free, f"{folder} exists and is not an empty folder; export to another one")


@contextmanager
def staging_folder(given: Path, overwrite: bool) -> Iterator[Path]:
    """A temporary folder to write in, which becomes the `given` one once all its files are written and checked.

    A flawed export is kept, since it may be the only copy of the weights, but never in the place of an earlier one.
    """
    require_vacant(given, overwrite)
    folder = given.resolve()
    with atomically(folder) as staging:
        staging.mkdir()
        try:
            yield staging
        except FlawedExport as flaw:
            has_earlier = folder.is_dir() and any(folder.iterdir())
            place = folder.with_name(f"{folder.name}-flawed") if has_earlier else folder
            _apply_umask(staging)
            storage.replace(staging, place)
            shown = place if has_earlier else given
            earlier = f". The earlier export in {given} is as it was." if has_earlier else ""
            raise UserError(f"{shown} is written, but {flaw}{earlier}") from None
        except Exception as error:
            # On a full disk, tokenizers raises a bare Exception, and safetensors an error of its own.
            if type(error) is not Exception and not isinstance(error, SafetensorError | OSError):
                raise
            raise UserError(f"cannot write {folder}: {first_line(error)}") from error
        _apply_umask(staging)


def as_shipped(model: PreTrainedModel, source: ModelSource) -> PreTrainedModel:
    """0.1.0 loaded only the text model of some classes. This puts such a one back among its towers."""
    if not source.as_in_0_1 or not source.can_be_reloaded or auto_class(source.config) is source.auto_class:
        return model
    with_towers = replace(source, as_in_0_1=False, adapters=[])
    shipped, _ = with_towers.load(model.dtype, seed=0, lazily=True)
    if type(shipped) is type(model):
        return model
    layers = text_model(shipped).base_model
    shipped.set_submodule(next(name for name, part in shipped.named_modules() if part is layers), model.base_model)
    shipped.set_output_embeddings(model.get_output_embeddings())
    for config in (shipped.config, shipped.config.get_text_config()):
        config.tie_word_embeddings = model.config.tie_word_embeddings
    return shipped


def save_side_files(model: PreTrainedModel, policy: Policy, base: BaseFolder | None, dtype: str, folder: Path) -> None:
    """All of a model's folder but its weights."""
    if base:
        base.copy_files(folder)
    write_config(model, base.inventory.config if base else None, dtype, folder)
    save_policy_tokenizer(policy, base, folder)
    write_generation_config(model, policy.source.tokenizer, policy.chat, folder)
    if model.is_remote_code():
        custom_object_save(model, folder)


def save_policy_tokenizer(policy: Policy, base: BaseFolder | None, folder: Path) -> None:
    source = policy.source
    name = source.tokenizer.name_or_path
    is_own = source.tokenizer_source is None and name == source.name
    other = Path(name) if name and Path(name).is_dir() else local_folder(name, None, source.cache_dir)
    origin = base.path if base and (is_own or other is None) else other
    save_tokenizer(source.tokenizer, policy.chat, folder, origin, source.trust_remote_code)


def unloaded_tensors(base: BaseFolder | None, source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    if base is None or _has_other_layers(source.config, base.inventory.config):
        return
    inventory = base.inventory
    if not inventory.dtypes and source.can_be_reloaded and not source.as_in_0_1 and source.unloaded_tensors():
        names = listing(source.unloaded_tensors())
        terminal.warn(f"the base is not in safetensors, so the export lacks what training does not load: {names}")
    elif inventory.has_quantized_unloaded:
        terminal.warn(f"the export lacks quantised tensors that training does not load: {listing(inventory.unloaded)}")
    else:
        yield from base.unloaded_tensors()


def _has_other_layers(config: PreTrainedConfig, published: dict[str, Any]) -> bool:
    """Whether the base's unloaded tensors may be of layers that were cut on purpose."""
    text = config.get_text_config()
    key = text.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    layers = (published.get("text_config") or published).get(key)
    return layers is not None and layers != getattr(text, key, layers)


def _apply_umask(folder: Path) -> None:
    """safetensors lets only the owner read its files. A new folder shows the umask, which has no getter."""
    mode = folder.stat().st_mode
    for path in folder.rglob("*"):
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(mode & (0o7777 if path.is_dir() else 0o666))
