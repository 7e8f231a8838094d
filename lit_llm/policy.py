"""The model under training with its tokenizer: built from a model source and a tuning, and placed on a device."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm import terminal
from lit_llm.errors import require
from lit_llm.model.base_folder import BaseFolder, Inventory
from lit_llm.model.layers import layers_of, move_buffers
from lit_llm.model.loading import ModelSource
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.model.projector import Projector, ProjectorOptions, without_projector
from lit_llm.model.quantized_tensor import QuantizedTensor, stored_tensors
from lit_llm.model.spilling import spill, spilling
from lit_llm.model.towers import is_within, put_back, set_aside, weights_aside
from lit_llm.optim import by_decay
from lit_llm.seeds import seeded
from lit_llm.tuning import Tuning
from lit_llm.tuning.base import tuned
from lit_llm.tuning.parameter_counts import ParameterCounts
from lit_llm.tuning.quantized import cpu_copy, full_precision


@dataclass(frozen=True)
class Build:
    """All that goes into a policy at step 0, beside its model source and tuning.

    Attributes:
        weights: The dtype of the weights that train.
        frozen: The dtype of a base that the tuning freezes.
        chat_tokens: Tokens of the chat template that the model may never have been trained on.
        feature_width: The width of the data's features, if it has any.
    """

    seed: int
    weights: str = "float32"
    frozen: str = "float32"
    chat_tokens: tuple[int, ...] = ()
    feature_width: int | None = None

    def for_inference(self) -> Self:
        return replace(self, weights=self.frozen, chat_tokens=())


@dataclass(frozen=True)
class Chat:
    """The format that a model was trained in. `template` is None where the tokenizer has it already."""

    template: str | None
    stop_token_ids: list[int]


class Policy:
    """The model starts on the CPU. A backend then calls `place`, or calls `settle` and shards layer by layer.

    Args:
        lazily: Leave the weights mapped from their files, in the dtype that they have there, until they are settled.
            Those that have to be computed, such as stacked experts, are spilled to files.
        with_digest: Hash the weights before they change, for `at_step_0`.
        base: The source's model, if it is built already.

    Attributes:
        towers: The names of the parts that text never reaches. While training they are set aside.
        groups: The names of the weights that train: those that decay, and those that do not.
        shapes: The shapes of all that a checkpoint restores, whatever sharding does to them later.
        aliases: Each weight's names, of which a tied one has several.
        start: A short digest of the weights that were loaded.
        unsaved: What a checkpoint leaves out, since it never changes and can be loaded again.
        is_mapped: Whether the model may be larger than CPU memory, so that a copy of it has to be spilled.
    """

    def __init__(
        self,
        source: ModelSource,
        tuning: Tuning,
        build: Build,
        *,
        lazily: bool = False,
        with_digest: bool = False,
        base: PreTrainedModel | None = None,
    ) -> None:
        self.source = source
        self.tuning = tuning = tuning.for_source(source)
        self.build = build
        self.chat: Chat | None = None
        self.spare_files: dict[str, dict[str, bytes]] = {}  # its config and tokenizer, once a checkpoint has them
        self.inventory: Inventory | None = None  # of its base's folder, once a checkpoint has that
        self.kept_extras: Path | None = None  # a run folder's copy of what that folder has beside the weights
        self.is_untouched = True
        self.is_mapped = lazily
        self._dtype = getattr(torch, build.frozen if tuning.freezes_base else build.weights)
        # Adapters start from the dtype of their base, which therefore must not depend on the strategy.
        self._is_lazy = tuning.quantizes or (lazily and not tuning.freezes_base)
        new_tokens: list[int] = []
        if base is None:
            with spilling(lazily):
                base, new_tokens = source.load(self._dtype, build.seed, self._is_lazy, tuning.keeps_prequantized)
            if source.prequantized and not tuning.keeps_prequantized:
                terminal.note(f"{source.name} is in {source.prequantized.bits} bits, and is dequantised on loading")
        self.projector = self._projector_for(base) if build.feature_width else None
        self.digest = _whole_digest(base, *filter(None, [self.projector])) if with_digest else None
        self.start = _sample_digest(list(base.parameters()))[:8] if source.can_be_reloaded else None
        with seeded(build.seed, "tuning"):
            self.model, self.towers = tuned(base, tuning, sorted({*new_tokens, *build.chat_tokens}), source.as_in_0_1)
        self.summary = tuning.summary(self.model)
        if self.projector:
            if (source.projector or {}).get("alone"):
                self.model.requires_grad_(False)
            self.projector.attach(self.model, self.model.get_input_embeddings())
        self.trains_projector = bool(self.projector and self.projector.weight.requires_grad)
        self.active = tuning.active_set(self.model, build.seed)
        self._trained = set(self.active.trainable.values())
        self.groups = by_decay(self.active.trainable)
        self.shapes = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
        self.counts = ParameterCounts.of(self.model, self.active)

        weights = dict(self.model.named_parameters(remove_duplicate=False))
        names: dict[nn.Parameter, list[str]] = {}
        for name, weight in weights.items():
            names.setdefault(weight, []).append(name)
        self.aliases = list(names.values())
        state = self.model.state_dict(keep_vars=True)
        in_towers = {name: one for name, one in state.items() if is_within(name, self.towers)}
        weights |= {name: one for name, one in in_towers.items() if isinstance(one, nn.Parameter)}
        reloadable = tuning.freezes_base and (source.can_be_reloaded or tuning.quantizes)
        require(not reloadable or isinstance(source.pretrained, str), "quantize needs a model's name or folder")
        frozen = {name for name, weight in weights.items() if not weight.requires_grad}
        self.unsaved = {name for name in frozen if reloadable and not name.startswith(PROJECTOR)}
        self.unsaved_digest = _sample_digest([weights[name] for name in sorted(self.unsaved)]) if reloadable else None
        self._loaded_buffers = self._present_buffers()
        self._loaded_buffers |= {name: one for name, one in in_towers.items() if name not in self.unsaved}

    def _projector_for(self, base: PreTrainedModel) -> Projector:
        options = ProjectorOptions(**self.source.projector or {})
        saved = self.source.saved_projector()
        with seeded(self.build.seed, "projector"):
            projector = saved or Projector(self.build.feature_width or 0, base.get_input_embeddings().weight.shape[1])
        by_default = saved is None or options.alone
        return projector.requires_grad_(by_default if options.trainable is None else options.trainable)

    @property
    def can_be_switched_off(self) -> bool:
        """Whether the tuning's `switched_off` gives the policy as it was at step 0."""
        return self.tuning.can_be_switched_off and not self.trains_projector

    def dtype_of(self, weight: nn.Parameter) -> torch.dtype:
        if weight in self._trained:
            return getattr(torch, self.build.weights)
        return self._dtype if self._is_lazy and weight.is_floating_point() else weight.dtype

    def settle(self, weight: nn.Parameter, device: torch.device) -> None:
        """Move a weight to `device`, in the dtype that it computes in."""
        weight.data = weight.data.to(device, self.dtype_of(weight))

    def place(self, device: torch.device) -> None:
        self.active.place(device, self.settle)

    def quantize_mapped(self, device: torch.device) -> None:
        """Round a mapped policy's frozen layers as training did. Each is quantised on `device`, and then spilled."""
        for layer in layers_of(self.model):
            self.active.quantize(layer, device, self.settle)
            for weight in layer.parameters():
                if isinstance(weight, QuantizedTensor):
                    self.settle(weight, torch.device("cpu"))
                    weight.quantized.values = spill(weight.quantized.values)

    def set_towers_aside(self) -> None:
        set_aside(self.model, self.towers)

    def put_towers_back(self) -> None:
        """Make the model an ordinary one again, if it is on the CPU as its towers are."""
        if self.model.device.type == "cpu":
            for weight in weights_aside(self.model):
                self.settle(weight, torch.device("cpu"))
            put_back(self.model)
            move_buffers(self.model, torch.device("cpu"))

    def release(self) -> None:
        """Forget the weights that were loaded, once a strategy has put its shards in their place."""
        self.active.trainable.clear()
        self._trained.clear()

    def buffers(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint that no strategy shards: buffers, of any stage of a pipeline, and towers."""
        return self._loaded_buffers | self._present_buffers()

    def _present_buffers(self) -> dict[str, Tensor]:
        return {name: one for name, one in self.model.named_buffers(remove_duplicate=False) if name in self.shapes}

    def at_step_0(self) -> dict[str, Any]:
        """All that decides what the policy computed before it was trained. Its name and folder are no part of that."""
        config = self.source.config.to_dict()
        incidental = ("_name_or_path", "dtype", "transformers_version", "use_cache")
        return {
            "weights": [self.digest, *self.source.adapter_digests] if self.source.init_from else self.digest,
            "config": {key: value for key, value in config.items() if key not in incidental},
            "tuning": None if self.tuning.starts_as_base else [self.tuning.describe(), self.build.seed],
            "dtype": self._dtype,
        }

    def assign(self, weights: dict[str, Tensor]) -> None:
        """Take `weights` in place of the model's own, without a copy where the dtype agrees."""
        for name, buffer in self.buffers().items():
            buffer.data = weights[name].to(buffer.dtype)
        for name, weight in self.model.named_parameters():
            if not isinstance(weight, QuantizedTensor):
                weight.data = spill(weights.get(name, weight.data).to(self.dtype_of(weight)))

    def to_save(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of the model's `weights`, those that a checkpoint holds. A quantised one is saved as its master."""
        return {name: full_precision(weight) for name, weight in weights.items() if name not in self.unsaved}

    def unpacked(self) -> Self:
        """With a model that transformers or peft can save: no projector in it, and masters for quantised weights."""
        plain = copy.copy(self)
        plain.model = without_projector(self.model) if self.projector else self.model
        if self.tuning.quantizes and not self.tuning.freezes_base:
            plain.model = cpu_copy(plain.model, may_share=True)
        return plain

    def base_folder(self) -> BaseFolder | None:
        """The base's own, or if that is gone what a checkpoint and its run folder have kept of it."""
        found = BaseFolder.of(replace(self.source, as_in_0_1=False) if self.source.as_in_0_1 else self.source)
        if self.inventory is None:
            return found
        if found and found.inventory.config != self.inventory.config:
            found = None  # another model has taken its place
        if found and (found.inventory.dtypes or not self.inventory.dtypes):
            return found
        kept = BaseFolder.kept_in(self.kept_extras, self.inventory)
        return kept or BaseFolder(self.inventory, found.path if found else None)

    def save_extras(self, folder: Path) -> None:
        """What an export holds beside the model."""
        if self.projector:
            self.projector.save(folder)


def _whole_digest(*parts: nn.Module) -> str:
    """Of the values alone, so that a weight gives the same before it is settled and after."""
    digest = xxhash.xxh3_128()
    for tensor in (one for part in parts for weight in part.state_dict().values() for one in stored_tensors(weight)):
        for piece in tensor.flatten().split(2**20):
            digest.update(piece.to("cpu", torch.float32).numpy().data)
    return digest.hexdigest()


def _sample_digest(weights: list[Tensor]) -> str:
    """Tells models apart by a sample of each tensor, rounded so that fp32 and bf16 copies agree."""
    stored = (stored_tensors(weight)[0] for weight in weights)
    samples = (one.detach().flatten()[:1024].to("cpu", torch.bfloat16).float().numpy() for one in stored)
    return xxhash.xxh3_128_hexdigest(b"".join(sample.tobytes() for sample in samples))
