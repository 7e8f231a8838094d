"""What a checkpoint holds beside the weights to build its policy again."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from lit_llm import terminal
from lit_llm.errors import UserError, first_line, require
from lit_llm.model.base_folder import Inventory
from lit_llm.model.loading import MissingWeights, ModelSource
from lit_llm.model.spilling import spilling
from lit_llm.policy import Build, Chat, Policy
from lit_llm.tuning import Full, Tuning


@dataclass(frozen=True)
class SavedPolicy:
    """Plain data. The fields are stored under these names.

    Attributes:
        start: A short digest of the weights at step 0.
        origin: The fields of the `ModelSource`.
        files: By such a field, the files of a config or tokenizer that was given as an object, and so has no name.
        unsaved_digest: A digest of the frozen weights that the checkpoint leaves out.
        spare_files: As `files`, for the day when the base is gone. Only a checkpoint with all weights has them.
        inventory: Likewise, the fields of the base's `Inventory`.
    """

    name: str
    start: str | None
    origin: dict[str, Any]
    files: dict[str, dict[str, bytes]]
    tuning: dict[str, Any]
    build: dict[str, Any]
    chat: dict[str, Any] | None
    unsaved_digest: str | None
    spare_files: dict[str, dict[str, bytes]] = field(default_factory=dict)
    inventory: dict[str, Any] | None = None

    @classmethod
    def of(cls, policy: Policy) -> Self:
        source = policy.source
        origin = {one.name: getattr(source, one.name) for one in fields(ModelSource)}
        origin["adapters"] = [_anchored(folder) for folder in source.adapters]
        if policy.projector:  # its weights are in the checkpoint
            origin["projector"] = (source.projector or {}) | {"path": None, "trainable": policy.trains_projector}
        files = {}
        if not isinstance(source.pretrained, str):
            files["pretrained"] = _as_files(source.config, policy.model.generation_config)
        if files or not isinstance(source.tokenizer_source, str | None):
            files["tokenizer_source"] = _as_files(source.tokenizer)
        if "pretrained" not in files and not policy.unsaved and not policy.spare_files:
            policy.spare_files = _spare_files(policy)
            base = policy.base_folder()
            policy.inventory = base.inventory if base else None
        for key in ("pretrained", "tokenizer_source"):
            origin[key] = _anchored(origin[key]) if isinstance(origin[key], str) else None
        return cls(
            name=source.name,
            start=policy.start,
            origin=origin,
            files=files,
            tuning=policy.tuning.describe(),
            build=asdict(policy.build),
            chat=asdict(policy.chat) if policy.chat else None,
            unsaved_digest=policy.unsaved_digest,
            spare_files=policy.spare_files,
            inventory=asdict(policy.inventory) if policy.inventory else None,
        )

    @property
    def as_in_0_1(self) -> bool:
        """Whether the run began under 0.1.0, which stored no such field."""
        return self.origin.get("as_in_0_1", True)

    def untrained(self, **changes: Any) -> Policy:
        """The policy on the CPU, before the checkpoint's weights are loaded. `changes` are to its source."""
        saved = self._loadable(changes)
        with saved._source(changes) as source:
            if "pretrained" in saved.files:
                built, _ = replace(source, random_init=True, adapters=[]).load(torch.float32, seed=0)
                built.name_or_path = self.name
                source = replace(source, pretrained=built, adapters=[])
            policy = Policy(source, Tuning.from_description(self.tuning), Build(**self.build))
        policy.place(torch.device("cpu"))
        return policy

    def mapped(self, weights: dict[str, Tensor], device: torch.device | None = None, **changes: Any) -> Policy:
        """The policy on the CPU with these `weights`, which are mapped from files and are not copied.

        Frozen layers that were quantised for training are quantised again, on `device`.
        """
        tuning = Tuning.from_description(self.tuning)
        build = Build(**self.build)
        saved = self._loadable(changes)
        with spilling(), saved._source(changes) as source:
            is_in_memory = "pretrained" in saved.files
            if is_in_memory:
                source = replace(source, random_init=True, adapters=[])
            base = None
            # Another tuning may rename the weights, and earlier adapters may have untied the head.
            if type(tuning) is Full and not source.adapters:
                base = source.with_weights(weights, getattr(torch, build.weights))
            if is_in_memory:
                built = source.load(torch.float32, seed=0)[0] if base is None else base
                built.name_or_path = self.name
                source = replace(source, pretrained=built, random_init=False)
                base = None
            policy = Policy(source, tuning, build, lazily=True, base=base)
            policy.start = self.start
            self.restore(policy, weights)
            policy.assign(weights)
            policy.quantize_mapped(device or torch.device("cpu"))
        return policy

    def restore(self, policy: Policy, weights: dict[str, Tensor]) -> None:
        """Make sure that `weights` fit `policy`, and restore all of it but the weights."""
        if self.unsaved_digest is not None and policy.unsaved_digest is not None:
            require(
                self.unsaved_digest == policy.unsaved_digest,
                f"the checkpoint was trained on other frozen weights: those that {self.origin['pretrained']} had, "
                f"not those of {policy.source.name} with its adapters now",
            )
        shapes = {name: policy.shapes[name] for name in policy.unsaved}
        shapes |= {name: weight.shape for name, weight in weights.items()}
        unfit = [name for name in sorted(policy.shapes | shapes) if policy.shapes.get(name) != shapes.get(name)]
        require(not unfit, f"the checkpoint is of another model: {len(unfit)} tensors differ, such as {unfit[:1]}")
        policy.chat = Chat(**self.chat) if self.chat else None
        policy.inventory = Inventory(**self.inventory) if self.inventory else None
        policy.is_untouched = False

    def _loadable(self, changes: dict[str, Any]) -> Self:
        """Itself, or if its base can no longer be loaded, one that stands on the spare files."""
        if "pretrained" in self.files or "pretrained" in changes:
            return self
        try:
            with self._source(changes) as source:
                _require_whole(source)
                self._require_unchanged(source)
        except UserError as error:
            if "trust_remote_code" in str(error):
                raise
            return self._without_base(error)
        return self

    def _require_unchanged(self, source: ModelSource) -> None:
        if self.inventory and source.folder:
            config = json.loads((source.folder / CONFIG_NAME).read_bytes())
            require(config == self.inventory["config"], "its config.json has changed")

    def _without_base(self, error: UserError) -> Self:
        has_all_weights = self.unsaved_digest is None
        alone = {"adapters": [], "random_init": True}
        if self.spare_files:
            terminal.note(f"{self.name} is gone or has changed, so the config and tokenizer come from the checkpoint")
            alone |= {"random_init": False, "config_overrides": {}, "revision": None}
            return replace(self, files=self.spare_files, origin=self.origin | alone)
        if has_all_weights and isinstance(error, MissingWeights):
            return replace(self, origin=self.origin | alone)
        lack = "the config and tokenizer" if has_all_weights else "the frozen weights"
        remedy = "say where that model is now, with `lit-llm export --pretrained` or the argument `pretrained`"
        raise UserError(f"the checkpoint lacks {lack} of {self.name}, and {error}; {remedy}") from error

    @contextmanager
    def _source(self, changes: dict[str, Any]) -> Iterator[ModelSource]:
        """The model source. The files that the checkpoint carries exist for as long as this context."""
        # Only the caller can trust remote code.
        settings: dict[str, Any] = self.origin | {"as_in_0_1": self.as_in_0_1, "trust_remote_code": False} | changes
        with tempfile.TemporaryDirectory() as scratch:
            for key in self.files.keys() - changes.keys():
                settings[key] = _from_files(self.files[key], Path(scratch) / key)
            yield ModelSource(**settings)


def _spare_files(policy: Policy) -> dict[str, dict[str, bytes]]:
    """They pass through the temporary folder. If that is full, a checkpoint without them is better than none."""
    try:
        return {
            "pretrained": _as_files(copy.deepcopy(policy.model.config), policy.model.generation_config),
            "tokenizer_source": _as_files(policy.source.tokenizer),
        }
    except Exception as error:  # tokenizers raises a bare one
        terminal.warn(f"this checkpoint lacks the config and tokenizer, and needs its base: {first_line(error)}")
        return {}


def _require_whole(source: ModelSource) -> None:
    require(source.config and source.tokenizer, f"{source.name} has no tokenizer")
    source.require_weights()
    for folder in source.adapters:
        require(Path(folder).is_dir(), f"there is no adapter folder {folder}")


def _anchored(name: str) -> str:
    """A hub name as it is, and a folder so that it is found from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _as_files(*parts: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            if isinstance(part, GenerationConfig):  # whose own method refuses settings that many models ship with
                part.to_json_file(Path(scratch, GENERATION_CONFIG_NAME))
            else:
                part.save_pretrained(scratch)
        return {file.name: file.read_bytes() for file in Path(scratch).iterdir() if file.is_file()}


def _from_files(files: dict[str, bytes], folder: Path) -> str:
    folder.mkdir()
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)
    return str(folder)
