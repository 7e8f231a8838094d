"""What a base model's folder holds beside the weights that training loads: its other files and its other tensors."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from huggingface_hub import is_offline_mode, snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from lit_llm import terminal
from lit_llm.errors import first_line
from lit_llm.model.loading import ModelSource
from lit_llm.model.weight_files import local_folder, tensor_files
from lit_llm.storage import atomically

_WEIGHTS = "*.safetensors *.index.json *.bin *.pt *.pth *.ckpt *.gguf *.onnx* *.h5 *.msgpack *.ot *.tflite *.npz"
# What describes the base itself, or the run that made it. An export has its own.
_OF_THE_BASE = "README.md *.png *.jpg *.jpeg *.gif *.svg Modelfile trainer_state.json *_results.json"
# Servers take these to mean that the weights are still in the base's quantised format.
_OF_A_FORMAT = "hf_quant_config.json quantize_config.json quant_config.json"
# A local folder may hold the user's own things, which must not be uploaded with a model.
_PRIVATE = ".* *.jsonl *.csv *.tsv *.parquet *.xlsx *.ipynb *.log *.tfevents.* *.zip *.tar *.gz"
_LEFT_OUT = f"{_WEIGHTS} {_OF_THE_BASE} {_OF_A_FORMAT} {_PRIVATE} prompt_format.json".split()
_TEMPLATES = "additional_chat_templates"
# Old checkpoints store these constants, and transformers skips them for every model.
_CONSTANTS = re.compile(r"(rotary_emb\.inv_freq|position_ids)$")


@dataclass(frozen=True)
class Inventory:
    """Plain data, which a checkpoint stores under these names.

    Attributes:
        config: The contents of config.json.
        files: The names of the files that an export takes over.
        dtypes: Each tensor's dtype, as safetensors spells it.
        unloaded: The tensors that the model's class does not have.
    """

    config: dict[str, Any]
    files: list[str]
    dtypes: dict[str, str]
    unloaded: list[str]

    @property
    def has_quantized_unloaded(self) -> bool:
        """Whether unloaded tensors are in the base's quantised format, which an export's config no longer names."""
        is_plain = all(self.dtypes[name] in ("F32", "BF16", "F16") and "scale" not in name for name in self.unloaded)
        return "quantization_config" in self.config and not is_plain


@dataclass(frozen=True)
class BaseFolder:
    """`path` is the base's own folder, or a run's copy of its extras, or None if neither is left."""

    inventory: Inventory
    path: Path | None

    @classmethod
    def of(cls, source: ModelSource) -> Self | None:
        """From the files on this machine. A model that is built already, or random, gives its folder's files alone."""
        path = local_folder(source.name, source.revision, source.cache_dir) if source.config.name_or_path else None
        if path is None:
            return None
        config = json.loads((path / CONFIG_NAME).read_bytes())
        found = [*path.iterdir(), *path.glob(f"{_TEMPLATES}/*")]
        kept = (file for file in found if file.is_file() and not any(fnmatch(file.name, one) for one in _LEFT_OUT))
        files = sorted(file.relative_to(path).as_posix() for file in kept)
        dtypes = stored_dtypes(path) if source.can_be_reloaded else {}
        unloaded = {*source.unloaded_tensors(), *filter(_CONSTANTS.search, dtypes)} & dtypes.keys() if dtypes else ()
        return cls(Inventory(config, files, dtypes, sorted(unloaded)), path)

    @classmethod
    def kept_in(cls, path: Path | None, inventory: Inventory) -> Self | None:
        """With the extras that `keep` put in `path`, if they are this base's."""
        config = path / CONFIG_NAME if path else None
        is_own = config is not None and config.is_file() and json.loads(config.read_bytes()) == inventory.config
        return cls(inventory, path) if is_own else None

    @property
    def files(self) -> dict[str, Path]:
        paths = {name: self.path / name for name in self.inventory.files} if self.path else {}
        return {name: path for name, path in paths.items() if path.is_file()}

    def unloaded_tensors(self) -> Iterator[tuple[str, Tensor]]:
        files = tensor_files(self.path) if self.path else {}
        for name in filter(files.__contains__, self.inventory.unloaded):
            with safe_open(files[name], "pt") as file:
                yield name, file.get_tensor(name)

    @property
    def lost(self) -> list[str]:
        """The files and unloaded tensors that are no longer to be had."""
        present = {CONFIG_NAME, *self.files, *(tensor_files(self.path) if self.path else ())}
        return [name for name in (*self.inventory.files, *self.inventory.unloaded) if name not in present]

    @property
    def other_weights(self) -> list[str]:
        """Files of tensors that are no part of the checkpoint's index, and so of no export."""
        if self.path is None:
            return []
        indexed = set(tensor_files(self.path).values())
        return sorted(file.name for file in self.path.glob("*.safetensors") if file not in indexed)

    def copy_files(self, folder: Path) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)

    def keep(self, folder: Path) -> None:
        """Copy the extras, for the day when the base is gone."""
        with atomically(folder) as partial:
            partial.mkdir()
            self.copy_files(partial)
            if tensors := dict(self.unloaded_tensors()):
                save_file(tensors, partial / SAFE_WEIGHTS_NAME)


def download_extras(source: ModelSource) -> None:
    """Loading a hub model fetches only the files that it reads, and not the licence or a processor's."""
    path = local_folder(source.name, source.revision, source.cache_dir)
    if path is None or Path(source.name).is_dir() or is_offline_mode():
        return
    commit = path.name
    try:
        snapshot_download(source.name, revision=commit, cache_dir=source.cache_dir, ignore_patterns=[*_LEFT_OUT, "*/*"])
    except Exception as error:  # the hub client and HTTP share no narrower base
        terminal.warn(f"only the cached files of {source.name} can go into the export: {first_line(error)}")


def stored_dtypes(folder: Path) -> dict[str, str]:
    dtypes: dict[str, str] = {}
    for path in set(tensor_files(folder).values()):
        with safe_open(path, "pt") as file:
            dtypes |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return dict(sorted(dtypes.items()))
