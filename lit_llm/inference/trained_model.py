"""Finds the model that a user names: a run folder, an export, an adapter folder or a hub name."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel

from lit_llm.errors import UserError, require
from lit_llm.inference.loading import PromptFormat, load_model, read_format
from lit_llm.inference.saved_run import SavedRun
from lit_llm.model.adapter_folders import adapters_before, is_adapter
from lit_llm.model.loading import ModelSource
from lit_llm.run_folder import RunFolder


@dataclass(frozen=True)
class Placement:
    """Where a model computes. Without a `dtype`, it keeps the one that it was saved in."""

    device: torch.device
    dtype: torch.dtype | None

    def load(self, source: ModelSource, seed: int = 0) -> PreTrainedModel:
        """A model that has to be put together, as from a base and its adapters."""
        with self.explaining_memory(source.name):
            model, _ = source.load(self.dtype or source.config.dtype or torch.float32, seed)
            return model.to(self.device).eval()

    @contextmanager
    def explaining_memory(self, name: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise UserError(f"{name} does not fit on {self.device}; try --dtype bfloat16, or --device cpu") from None


@dataclass(frozen=True)
class TrainedModel:
    """A model whose weights are not loaded yet.

    Attributes:
        location: The folder or hub name of the export or the adapter.
        run: The run that it comes from, if it is still in that run's folder.
    """

    location: str
    source: ModelSource
    run: SavedRun | None

    @classmethod
    def named(cls, name: str, trust_remote_code: bool = False) -> Self:
        path = Path(name).expanduser()
        folder = RunFolder(path)
        run = SavedRun.at(path)
        for export in (path, folder.model):
            if (export / "config.json").is_file():
                return cls(str(export), ModelSource(str(export), trust_remote_code=trust_remote_code), run)
        for adapter in (path, folder.adapter):
            if is_adapter(adapter):
                base = run.base(trust_remote_code) if run else _base_of(adapter, trust_remote_code)
                adapters = [*adapters_before(adapter), str(adapter)]
                source = replace(base, adapters=adapters, tokenizer_source=None, projector=None, as_in_0_1=False)
                return cls(str(adapter), source, run)
        advice = "write one with `lit-llm export CHECKPOINT FOLDER`"
        require(not folder.checkpoints.is_dir(), f"the run in {name} has no model/; {advice}")
        require(not (path / "adapter_config.json").is_file(), f"{name} holds an adapter without its weights; {advice}")
        require(not path.is_file() and path.suffix != ".ckpt", f"{name} is not a model's folder; {advice}")
        return cls(name, ModelSource(name, trust_remote_code=trust_remote_code), None)

    @property
    def prompt_format(self) -> PromptFormat | None:
        return read_format(self.location)

    def load(self, placement: Placement) -> PreTrainedModel:
        if self.source.adapters:
            return placement.load(self.source, self.run.seed if self.run else 0)
        with placement.explaining_memory(self.location):
            return load_model(self.location, placement.device, placement.dtype, self.source.trust_remote_code)


def _base_of(adapter: Path, trust_remote_code: bool) -> ModelSource:
    file = adapter / "adapter_config.json"
    try:
        config = json.loads(file.read_bytes())
    except ValueError:
        raise UserError(f"{file} is damaged; export the adapter again") from None
    name = config.get("base_model_name_or_path")
    require(name, f"{file} names no base model; write its hub name or folder under base_model_name_or_path")
    return ModelSource(name, revision=config.get("revision"), trust_remote_code=trust_remote_code)
