"""Puts feature rows, such as a video's frames, into a sequence in the place of tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lit_llm.compat.torch_modules import without_child
from lit_llm.errors import UserError, require

NAME = "mm_projector"  # as in the files of LLaVA and VTimeLLM
FILE = "projector.safetensors"
BESIDE_AN_ADAPTER = "non_lora_trainables.bin"


@dataclass(frozen=True)
class ProjectorOptions:
    """The linear map from feature rows to the model's embeddings.

    Attributes:
        path: Its file, or a folder that has one. The last of `adapters` that brings a projector has the last word.
            With neither, it is the one that the model was exported with, or a new one.
        trainable: By default, a new one trains and a loaded one does not.
        alone: Train nothing else.
    """

    path: str | None = None
    trainable: bool | None = None
    alone: bool = False

    def __post_init__(self) -> None:
        require(not (self.alone and self.trainable is False), "projector.alone needs a projector that is trainable")


class Projector(nn.Linear):
    """A submodule of the model that runs in a hook on the embeddings, so the model's own code needs no change."""

    def attach(self, model: nn.Module, embeddings: nn.Module) -> None:
        model.add_module(NAME, self)
        self._embeddings = [embeddings]  # in a list, so that they do not become a part of this module

    @contextmanager
    def replacing(self, frames: Tensor, places: Tensor) -> Iterator[None]:
        """Context in which projected `frames` replace the embeddings at `places`, counted across all model calls."""
        offset = 0

        def substitute(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            nonlocal offset
            tokens = embedded.shape[1]
            indices = places - offset
            offset += tokens
            # All frames are projected, even none: the ranks of a sharded model must call the same modules.
            projected = self(frames.to(self.weight.dtype)).to(embedded.dtype)
            # The frames of other calls go to a spare row at the end, which avoids a device synchronisation.
            indices = indices.masked_fill((indices < 0) | (indices >= tokens), tokens)
            return torch.cat([embedded[0], embedded[0, :1]]).index_put((indices,), projected)[None, :-1]

        with self._embeddings[0].register_forward_hook(substitute):
            yield

    def save(self, folder: Path) -> None:
        tensors = {f"{NAME}.{name}": tensor.to("cpu", torch.float32) for name, tensor in self.state_dict().items()}
        save_file(tensors, folder / FILE)


def file_in(folder: str | Path) -> Path | None:
    files = (Path(folder) / name for name in (FILE, f"{NAME}.bin"))
    return next((file for file in files if file.is_file()), None)


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Named tensors, without running any code that a pickle may hold."""
    try:
        found = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise UserError(f"{file} is damaged, or holds more than tensors, and code is never run from a file") from error
    is_named = isinstance(found, dict) and all(isinstance(value, Tensor) for value in found.values())
    require(is_named, f"{file} does not map names to tensors")
    return found


def weights_among(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A projector's `weight` and `bias`, whatever prefix their names have."""
    return {key: tensors[name] for name in tensors for key in ("weight", "bias") if name.endswith(f"{NAME}.{key}")}


def projector_file(options: ProjectorOptions, model: str, adapters: list[str]) -> Path | None:
    """The file to start from, if the settings name any."""
    files = [file_in(model)]
    if options.path is not None:
        path = Path(options.path).expanduser()
        files = [path if path.is_file() else file_in(path)]
        require(files[0], f"projector.path: there is no file {path}, nor a folder with {FILE} or {NAME}.bin")
    for folder in adapters:
        beside = Path(folder) / BESIDE_AN_ADAPTER
        if beside.is_file() and weights_among(read_tensors(beside)):
            files.append(beside)
        files.append(file_in(folder))
    return next(filter(None, reversed(files)), None)


def read_projector(file: Path, width: int) -> Projector:
    """Load a projector for a model whose embeddings have this `width`."""
    weights = weights_among(read_tensors(file))
    require(len(weights) == 2, f"{file} has no tensors whose names end in {NAME}.weight and {NAME}.bias")
    shape = list(weights["weight"].shape)
    fits = len(shape) == 2 and shape[0] == width and weights["bias"].shape == (width,)
    require(fits, f"the projector in {file} has the shape {shape}, and the model's embeddings the width {width}")
    projector = Projector(shape[1], width, device="meta")
    projector.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
    return projector


def without_projector(model: nn.Module) -> Any:
    """The same model and weights, as plain transformers or peft know them."""
    return without_child(model, NAME)
