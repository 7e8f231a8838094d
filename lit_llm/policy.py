"""The model under training with its tokenizer: built from an origin and a tuning, saved, restored and exported."""

import tempfile
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm.errors import require
from lit_llm.export.writing import Chat, save_model, save_tokenizer, vacant
from lit_llm.model.adapters import copy_earlier
from lit_llm.model.loading import Origin
from lit_llm.seeds import seeded
from lit_llm.tuning import Tuning


@dataclass(frozen=True)
class Build:
    """All that goes into a policy at step 0, beside its origin and tuning.

    Attributes:
        weights: The dtype of the weights that train.
        frozen: The dtype of a base that the tuning freezes.
        chat_tokens: Tokens of the chat template that the model may never have been trained on.
    """

    seed: int
    weights: str = "float32"
    frozen: str = "float32"
    chat_tokens: tuple[int, ...] = ()


class Policy:
    def __init__(self, origin: Origin, tuning: Tuning, build: Build) -> None:
        self.origin, self.tuning, self.build = origin, tuning, build
        self.chat: Chat | None = None
        base, new_tokens = origin.load(
            getattr(torch, build.frozen if tuning.freezes_base else build.weights), build.seed
        )
        with seeded(build.seed, "tuning"):
            self.model: PreTrainedModel = tuning.apply(base, sorted({*new_tokens, *build.chat_tokens}))
        for weight in self.model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(getattr(torch, build.weights))

        # A checkpoint leaves out what never changes and can be loaded again, and keeps a digest to know it by.
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        reloadable = tuning.freezes_base and origin.can_be_reloaded
        self.unsaved = {name for name, weight in weights.items() if reloadable and not weight.requires_grad}
        self._unsaved_digest = _sample_digest([weights[name] for name in sorted(self.unsaved)])

    def describe(self) -> dict[str, Any]:
        """What a checkpoint needs beside the weights to make this policy again. It is plain data."""
        origin = {field.name: getattr(self.origin, field.name) for field in fields(Origin)}
        origin["adapters"] = [_anchored(folder) for folder in self.origin.adapters]
        files = {}
        for key, source in (("pretrained", self.origin.config), ("tokenizer_source", self.origin.tokenizer)):
            if not isinstance(origin[key], str | None) or not isinstance(self.origin.pretrained, str):
                files[key] = _as_files(source, *([self.model.generation_config] if key == "pretrained" else []))
            origin[key] = _anchored(origin[key]) if isinstance(origin[key], str) else None
        return {
            "origin": origin,
            "files": files,
            "tuning": self.tuning.describe(),
            "build": asdict(self.build),
            "chat": asdict(self.chat) if self.chat else None,
            "unsaved_digest": self._unsaved_digest,
        }

    @classmethod
    def from_description(cls, saved: dict[str, Any], **changes: Any) -> Self:
        """The policy that was described, as it was at step 0 or with random weights, with `changes` to its origin."""
        settings = saved["origin"] | changes
        with tempfile.TemporaryDirectory() as scratch:
            for key in saved["files"].keys() - changes.keys():
                settings[key] = _from_files(saved["files"][key], Path(scratch) / key)
            origin = Origin(**settings)
            if "pretrained" in saved["files"]:
                empty = replace(origin, random_init=True, adapters=[])
                built, _ = empty.load(torch.float32, seed=0)
                origin = replace(origin, pretrained=built, adapters=[])
            return cls(origin, Tuning.from_description(saved["tuning"]), Build(**saved["build"]))

    def restore_chat(self, saved: dict[str, Any]) -> None:
        self.chat = Chat(**saved["chat"]) if saved["chat"] else None

    def completed(self, weights: dict[str, Tensor], saved: dict[str, Any]) -> dict[str, Tensor]:
        """A checkpoint's `weights` with those that it left out, once it is clear that they are this model's."""
        own = self.model.state_dict()
        if saved["unsaved_digest"] is not None and self._unsaved_digest is not None:
            was = saved["origin"]["pretrained"]
            require(
                saved["unsaved_digest"] == self._unsaved_digest,
                f"the checkpoint was trained on other frozen weights: those that {was} had, not those of "
                f"{self.origin.name} with its adapters now",
            )
        whole = {name: own[name] for name in self.unsaved} | weights
        unfit = [name for name in sorted(own | whole) if name not in own or name not in whole]
        unfit += [name for name in own if name in whole and own[name].shape != whole[name].shape]
        require(not unfit, f"the checkpoint is of another model: {len(unfit)} tensors differ, such as {unfit[:1]}")
        return whole

    def export(self, folder: Path, overwrite: bool) -> None:
        with vacant(folder, overwrite) as place:
            save_model(self.tuning.merged(self.model), self.origin.tokenizer, self.chat, place)

    def export_adapter(self, folder: Path, overwrite: bool) -> None:
        with vacant(folder, overwrite) as place:
            self.tuning.save_adapter(self.model, place)
            save_tokenizer(self.origin.tokenizer, self.chat, place)
            copy_earlier(self.origin.adapters, place)


def _sample_digest(weights: list[Tensor]) -> str | None:
    """Tells models apart by a sample of each tensor, rounded so that fp32 and bf16 copies agree."""
    samples = (weight.detach().flatten()[:1024].to("cpu", torch.bfloat16).float().numpy() for weight in weights)
    return xxhash.xxh3_128_hexdigest(b"".join(sample.tobytes() for sample in samples)) if weights else None


def _anchored(name: str) -> str:
    """A hub name as it is, and a folder so that it is found from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _as_files(*parts: PreTrainedTokenizerBase | Any) -> dict[str, bytes]:
    """What was handed over as an object has no name to be loaded by, so the checkpoint carries its files."""
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            part.save_pretrained(scratch)
        return {file.name: file.read_bytes() for file in Path(scratch).iterdir() if file.is_file()}


def _from_files(files: dict[str, bytes], folder: Path) -> str:
    folder.mkdir()
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)
    return str(folder)
