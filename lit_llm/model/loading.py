"""Loads a model and its tokenizer as they are before training."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lit_llm import terminal
from lit_llm.errors import UserError, first_line, require
from lit_llm.model.adapter_folders import check_adapter, digests, without_contained
from lit_llm.model.adapter_merge import merge_saved, with_saved_adapter
from lit_llm.model.adapter_stage import AdapterStage
from lit_llm.model.architecture import auto_class, require_causal, require_language_model
from lit_llm.model.config import overridden
from lit_llm.model.prequantized import Prequantized, replace_bitsandbytes_layers
from lit_llm.model.projector import Projector, ProjectorOptions, projector_file, read_projector
from lit_llm.model.quantized_tensor import dequantize_weights
from lit_llm.model.spilling import spill, spill_loaded_weights
from lit_llm.model.weight_files import (
    dequantized_format,
    drop_quantization,
    local_folder,
    quantization_of,
    require_trainable_weights,
    skipped_tensors,
    unexpected_tensors,
)
from lit_llm.seeds import seeded


class MissingWeights(UserError):
    """A folder has a model's config, and not all of its weights."""


@dataclass
class ModelSource:
    """Where a model comes from, and what is done to it before it is tuned. The modules document these settings."""

    pretrained: str | PreTrainedModel
    tokenizer_source: str | PreTrainedTokenizerBase | None = None
    revision: str | None = None
    cache_dir: str | None = None
    trust_remote_code: bool = False
    config_overrides: dict[str, Any] = field(default_factory=dict)
    random_init: bool = False
    adapters: list[str] = field(default_factory=list)
    special_tokens: dict[str, str] = field(default_factory=dict)
    added_tokens: list[str] = field(default_factory=list)
    resize_embeddings: bool = True
    projector: dict[str, Any] | None = None  # the fields of `ProjectorOptions`
    init_from: str | None = None  # the adapter that the tuning goes on training, which brings its tokenizer
    as_in_0_1: bool = False  # for a checkpoint of 0.1.0: the class that it loaded, and the weights that it trained

    def __post_init__(self) -> None:
        # Both are known after `load`: what the merged adapters changed, and the digests of all earlier adapters.
        self.stages: list[AdapterStage] = []
        self.adapter_digests: list[str] = []
        if not isinstance(self.pretrained, str):
            kind = type(self.pretrained).__name__
            advice = "for an adapter, pass its base model and `adapters` or `tuning=LoRA()`"
            require(isinstance(self.pretrained, PreTrainedModel), f"a {kind} is not a transformers model; {advice}")
            require(
                not (self.config_overrides or self.random_init),
                "config_overrides and random_init need a model's name or folder, not a model that is built already",
            )

    @property
    def name(self) -> str:
        if isinstance(self.pretrained, str):
            return self.pretrained
        return self.pretrained.name_or_path or type(self.pretrained).__name__

    @property
    def adapter_folders(self) -> list[str]:
        return [*self.adapters, *filter(None, [self.init_from])]

    @property
    def can_be_reloaded(self) -> bool:
        return isinstance(self.pretrained, str) and not self.random_init

    @cached_property
    def config(self) -> PreTrainedConfig:
        if not isinstance(self.pretrained, str):
            return self.pretrained.config
        with _explained("model", self.pretrained):
            config = AutoConfig.from_pretrained(self.pretrained, **self._hub_options)
        require_language_model(config)
        if not self.config_overrides:
            return config
        written, _ = PreTrainedConfig.get_config_dict(self.pretrained, revision=self.revision, cache_dir=self.cache_dir)
        return overridden(config, written, self.config_overrides)

    @property
    def auto_class(self) -> Any:
        return AutoModelForCausalLM if self.as_in_0_1 else auto_class(self.config)

    @property
    def prequantized(self) -> Prequantized | None:
        return Prequantized.of(self.config) if self.can_be_reloaded else None

    @property
    def folder(self) -> Path | None:
        """Where the weights' files are on this machine, once they have been loaded."""
        return local_folder(self.name, self.revision, self.cache_dir) if self.can_be_reloaded else None

    @cached_property
    def generation_config(self) -> GenerationConfig:
        if not isinstance(self.pretrained, str):
            return self.pretrained.generation_config
        try:
            return GenerationConfig.from_pretrained(self.pretrained, revision=self.revision, cache_dir=self.cache_dir)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self._load_tokenizer()
        self._known_tokens = len(tokenizer)
        for role in self.special_tokens.keys() - set(tokenizer.SPECIAL_TOKENS_ATTRIBUTES):
            roles = ", ".join(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
            raise UserError(f'special_tokens has no role "{role}"; the roles are {roles}')
        tokenizer.add_special_tokens(dict(self.special_tokens))
        vocabulary = tokenizer.get_added_vocab()
        tokenizer.add_tokens([AddedToken(new, normalized=False) for new in self.added_tokens if new not in vocabulary])
        return tokenizer

    def load(
        self, dtype: torch.dtype, seed: int, lazily: bool = False, keep_quantized: bool = False
    ) -> tuple[PreTrainedModel, list[int]]:
        """The model, and the ids of the tokens that it has never seen.

        With `lazily`, weights may keep the dtype of their files, in which they are mapped and take no memory.
        With `keep_quantized`, the layers that bitsandbytes has quantised are not dequantised.
        """
        for index in range(len(self.adapters)):
            check_adapter(self.adapter_folders, index)
        if self.init_from:
            self.require_adapter(len(self.adapters))
        applied = without_contained(self.adapter_folders)
        to_merge = applied[:-1] if self.init_from else applied
        for folder in (folder for folder in self.adapters if folder not in to_merge):
            terminal.note(f"{folder} is part of a later adapter, so it is not applied again")
        # Adapters are merged in fp32, where their small changes are not rounded away one by one.
        load_dtype = torch.float32 if self.adapters else dtype
        with seeded(seed, "model"):
            model = self._weights(load_dtype, lazily and not self.adapters)
            if self.prequantized and not keep_quantized:
                dequantize_weights(model)
            rows = model.get_input_embeddings().weight.shape[0]
            tokens = len(self.tokenizer)
            if tokens > rows and self.resize_embeddings:
                for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                    layer.to(load_dtype)
                model.resize_token_embeddings(tokens)
                terminal.note(f"The embeddings grew from {rows:,} to {tokens:,} rows, for the tokenizer's new tokens")
            self.stages = [merge_saved(model, folder) for folder in to_merge]
        self.adapter_digests = digests(applied)
        for weight in model.parameters():  # not `model.to`, which would round the rotary frequencies too
            if weight.is_floating_point() and (self.adapters or not isinstance(self.pretrained, str)):
                weight.data = spill(weight.data.to(dtype))
        first_new = self._known_tokens if self.adapter_folders else min(self._known_tokens, rows)
        return model, list(range(first_new, min(tokens, model.get_input_embeddings().weight.shape[0])))

    def with_weights(self, weights: dict[str, Tensor], dtype: torch.dtype) -> PreTrainedModel:
        """The model for `dtype`, made of `weights` without a copy. Its own weights are neither read nor initialised."""
        meta_model = self.meta_model(dtype)
        meta_model.generation_config = self.generation_config
        # `from_pretrained` notes how the files name and stack their tensors, and an export is written the same way.
        model = self._pretrained(dtype, device_map="meta", use_kernels=False) if self.can_be_reloaded else meta_model
        _copy_constants(model, meta_model)
        if len(self.tokenizer) > model.get_input_embeddings().weight.shape[0] and self.resize_embeddings:
            model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)

        expected = model.state_dict(keep_vars=True)
        wrong = [name for name, meta in expected.items() if name not in weights or weights[name].shape != meta.shape]
        require(not wrong, f"the checkpoint is of another model: {len(wrong)} tensors differ, such as {wrong[:1]}")
        replacements: dict[Tensor, Tensor] = {}  # a tied weight has several names, and one replacement
        for name, meta in expected.items():
            is_weight = isinstance(meta, torch.nn.Parameter)
            tensor = torch.nn.Parameter(weights[name], meta.requires_grad) if is_weight else weights[name]
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, replacements.setdefault(meta, tensor))
        return model

    @cached_property
    def projector_file(self) -> Path | None:
        return projector_file(ProjectorOptions(**self.projector or {}), self.name, self.adapter_folders)

    def saved_projector(self) -> Projector | None:
        """The projector that the settings name or that comes with the model, if there is one."""
        config = self.config.get_text_config()
        width = getattr(config, "word_embed_proj_dim", None) or config.hidden_size
        return read_projector(self.projector_file, width) if self.projector_file else None

    def require_trainable(self) -> None:
        """Refuse, before any weight is loaded, a class or a quantised format that cannot be trained."""
        if self.can_be_reloaded:
            require_trainable_weights(self.config)
        require_causal(self.meta_model() if isinstance(self.pretrained, str) else self.pretrained)

    def require_adapter(self, index: int) -> None:
        """Refuse, before any weight is loaded, an entry of `adapter_folders` that does not fit the model."""
        folder = self.adapter_folders[index]
        setting = "adapters" if index < len(self.adapters) else "LoRA's init_from"
        check_adapter(self.adapter_folders, index, setting)
        if Path(folder).exists():
            with torch.random.fork_rng([]):
                with_saved_adapter(self.resized_meta_model(), folder, setting)

    def resized_meta_model(self) -> PreTrainedModel:
        """With as many embeddings as `load` gives it."""
        model = self.meta_model()
        if len(self.tokenizer) > model.get_input_embeddings().weight.shape[0] and self.resize_embeddings:
            model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        return model

    def unloaded_tensors(self) -> list[str]:
        """The names of the tensors that the model's files have, and its class does not."""
        if not hasattr(self, "_unloaded"):
            self._pretrained(torch.float32, device_map="meta", use_kernels=False)
        return self._unloaded

    def require_weights(self) -> None:
        """Check that the model exists, without downloading its weights."""
        is_local = self.config and isinstance(self.pretrained, str) and Path(self.pretrained).is_dir()
        if not is_local or self.random_init:
            return
        folder = Path(self.name)
        files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
        if not files:
            raise MissingWeights(f"{folder} has no weights; to start from random ones, set model.random_init")
        for index in folder.glob("*.index.json"):
            for name in sorted(set(json.loads(index.read_bytes()).get("weight_map", {}).values())):
                if not (folder / name).is_file():
                    raise MissingWeights(f"{folder} lacks {name}, which {index.name} names")

    def meta_model(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model with its shapes and buffers, and no weights."""
        with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
            model = self._from_config(dtype)
        model.tie_weights()
        return model

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.cache_dir, "trust_remote_code": self.trust_remote_code}

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        if not isinstance(self.tokenizer_source, str | None):
            return copy.deepcopy(self.tokenizer_source)
        # An earlier stage's adapter brings the tokens and the template that it was trained with.
        inherited = [folder for folder in self.adapter_folders if (Path(folder) / "tokenizer_config.json").is_file()]
        name = self.tokenizer_source or next(reversed(inherited), None)
        options = self._hub_options | {"revision": None}
        if name is None:
            require(self.config.name_or_path, "this model was built without a name, so pass its `tokenizer` too")
            name = self.config.name_or_path
            options = self._hub_options
        with _explained("tokenizer", name):
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        has_words = len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1
        require(has_words, f"{name} holds no tokenizer; name one with model.tokenizer")
        return tokenizer

    def _weights(self, dtype: torch.dtype, lazily: bool) -> PreTrainedModel:
        if not isinstance(self.pretrained, str):
            return self.pretrained
        if self.random_init:
            model = self._from_config(dtype)
            model.generation_config = self.generation_config
            return model
        quantized_format = dequantized_format(self.config)
        model = self._pretrained("auto" if lazily and not quantized_format else dtype)
        if quantized_format and not self.prequantized:
            terminal.note(f"{self.name} is in {quantized_format}, and is dequantised for training and for the export")
        if self._unloaded:
            count = terminal.counted(len(self._unloaded), "tensor")
            terminal.note(f"{self.name}: {count} not used, such as {self._unloaded[0]}")
        if model.dtype != dtype and lazily:
            _copy_constants(model, self.meta_model(dtype))
        return model

    def _from_config(self, dtype: torch.dtype) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        drop_quantization(config)
        return self.auto_class.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)

    def _pretrained(self, dtype: torch.dtype | str, **options: Any) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        config.dtype = None  # so that "auto" asks the weights themselves
        quantized_format = dequantized_format(config)
        if self.prequantized:
            options["device_map"] = {"": "cpu"}  # its scales cannot be read on the meta device, and the rest is mapped
        elif quantized_format:
            config.quantization_config = (quantization_of(config) or {}) | {"dequantize": True}
        with _explained("model", self.name), spill_loaded_weights():
            model, found = self.auto_class.from_pretrained(
                self.pretrained,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._hub_options,
                **options,
            )
        missing = sorted([*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])])
        if missing:
            raise UserError(
                f"{self.name} has no weights of the right shape for {terminal.counted(len(missing), 'tensor')}, "
                f"such as {missing[0]}. Check config_overrides, or set random_init to start from random weights."
            )
        if self.prequantized:
            replace_bitsandbytes_layers(model, model.dtype)
        if quantized_format:
            drop_quantization(model.config)
        unexpected = unexpected_tensors(model, set(found["unexpected_keys"]), self.folder)
        self._unloaded = sorted({*unexpected, *skipped_tensors(model, self.folder)})
        return model


def _copy_constants(model: PreTrainedModel, meta_model: PreTrainedModel) -> None:
    """Some models compute constants, such as the embeddings' scale, in their dtype. Use the run's, not the files'."""
    saved = model.state_dict().keys()
    for name, buffer in meta_model.named_buffers():
        if name not in saved:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)


@contextmanager
def _explained(what: str, name: str) -> Iterator[None]:
    """Turn the many ways in which loading fails into one short message."""
    path = Path(name)
    is_local = name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists()
    if is_local and not path.is_dir():
        raise UserError(f"there is no {what} folder {name}")
    if (path / "adapter_config.json").is_file() and what == "model":
        raise UserError(f"{name} holds an adapter: set model.pretrained to its base, and model.adapters to [{name}]")
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            advice = "set model.trust_remote_code, or for an export pass --trust_remote_code"
            raise UserError(f"{name} runs code of its own; if you trust it, {advice}") from error
        if what == "tokenizer" and is_local and not any(path.glob("*token*")):
            raise UserError(f"{name} holds no tokenizer; save the model's tokenizer there too") from error
        note = "" if is_local else " (it is no folder here, so the hub was asked)"
        raise UserError(f"cannot load the {what} {name}{note}: {first_line(error)}") from error
