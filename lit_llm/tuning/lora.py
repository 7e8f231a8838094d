"""Low-rank adapters, by peft."""

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_llm import terminal
from lit_llm.errors import UserError, first_line, require
from lit_llm.extras import require_package
from lit_llm.model.adapter_folders import CONFIG
from lit_llm.model.adapter_merge import merge_lora
from lit_llm.model.loading import ModelSource
from lit_llm.model.quantized_tensor import Bits, dequantize_weights
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.base import Tuning
from lit_llm.tuning.lora_config import EXPERTS, choose_targets, describe_targets, matching
from lit_llm.tuning.lora_init import SavedAdapter, saved_config
from lit_llm.tuning.lora_layer import accumulate_in_place
from lit_llm.tuning.lora_targets import text_names
from lit_llm.tuning.qlora import OnQuantizedBase
from lit_llm.tuning.quantized import cpu_copy

_BITS: dict[str, Bits] = {"int4": 4, "int8": 8}
_SAVED_SETTINGS = {"r": "r", "alpha": "lora_alpha", "use_rslora": "use_rslora", "use_dora": "use_dora", "bias": "bias"}


@dataclass
class LoRA(Tuning):
    """Train low-rank adapters on a frozen model.

    Attributes:
        r: The rank.
        alpha: An adapter's output is scaled by alpha / r.
        dropout: The dropout rate on an adapter's input.
        target_modules: The endings of the layers' names, or one regular expression. By default, the text model's
            linear layers and routed experts, without routers and weights that a fused kernel reads.
        exclude_modules: Layers to leave out of `target_modules`.
        modules_to_save: Modules to train in full, without an adapter.
        use_rslora: Scale by alpha / sqrt(r) instead.
        use_dora: Train each weight's magnitude apart from its direction.
        bias: Which of the model's biases to train too.
        quantize: Keep the frozen layers in 4 bits (NF4, as in QLoRA) or in 8.
        peft_options: Any other arguments of peft's `LoraConfig`.
        init_from: The folder of an adapter to go on training. It decides the rank, the scaling and the layers.
    """

    r: int = 8
    alpha: float = 16
    dropout: float = 0.0
    target_modules: list[str] | str = "all-linear"
    exclude_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    quantize: Literal["int4", "int8"] | None = None
    peft_options: dict[str, Any] | None = None
    init_from: str | None = None

    lr_factor: ClassVar[float] = 10.0
    freezes_base: ClassVar[bool] = True

    _leaves_targets_to_peft = False
    _prequantized = None  # of the base's files, if their quantised layers are kept

    def __post_init__(self) -> None:
        if self.init_from is not None:
            folder = Path(self.init_from).expanduser()
            self.init_from = str(folder.resolve())  # so that a checkpoint finds it from any working directory
            if (folder / CONFIG).is_file():  # if not, that is reported with the run's other problems
                self._adopt_saved_settings(folder)
        require(self.r >= 1, f"LoRA's r must be at least 1, not {self.r}")
        require(self.alpha > 0, f"LoRA's alpha must be above 0, not {self.alpha}")
        require(0 <= self.dropout < 1, f"LoRA's dropout must be from 0 to below 1, not {self.dropout}")
        require(self.quantize in (None, *_BITS), f"LoRA's quantize is int4 or int8, not {self.quantize}")
        if self.quantize:
            require_package("bitsandbytes", "LoRA's quantize")
        init = self._init
        require(
            init in (True, False, "gaussian", "orthogonal"),
            f"LoRA's init_lora_weights: {init} changes the base model or needs data, so the adapter would not fit it",
        )

    def _adopt_saved_settings(self, folder: Path) -> None:
        saved = saved_config(str(folder))
        for setting, key in _SAVED_SETTINGS.items():
            given = getattr(self, setting)
            value = getattr(saved, key)
            is_unset = given == getattr(LoRA, setting)
            require(is_unset or given == value, f"LoRA's {setting} is {given}, but {folder} has {value}; leave it out")
            setattr(self, setting, value)
        for key, given in (self.peft_options or {}).items():
            value = getattr(saved, key, None)
            require(given == value, f"LoRA's peft_options has {key}: {given}, but {folder} has {value}; leave it out")

    @property
    def starting_adapter(self) -> str | None:
        return self.init_from

    @property
    def quantizes(self) -> bool:
        return self.quantize is not None or self.keeps_prequantized

    @property
    def keeps_prequantized(self) -> bool:
        return self._prequantized is not None

    @property
    def needs_whole_weights(self) -> str | None:
        return "DoRA" if self.use_dora else None

    @property
    def starts_as_base(self) -> bool:
        return self._adds_nothing_at_first and not self.quantizes

    @property
    def can_be_switched_off(self) -> bool:
        return self._adds_nothing_at_first and self.bias == "none"

    @property
    def _init(self) -> bool | str:
        return (self.peft_options or {}).get("init_lora_weights", True)

    @property
    def _adds_nothing_at_first(self) -> bool:
        # DoRA's magnitudes and the orthogonal initialisation cancel out only up to rounding.
        return self._init in (True, "gaussian") and not self.use_dora and not self.init_from

    def switched_off(self, model: PreTrainedModel) -> AbstractContextManager:
        return model.disable_adapter()

    def active_set(self, model: PreTrainedModel, seed: int) -> ActiveSet:
        if self.quantize:
            return OnQuantizedBase(model, _BITS[self.quantize])
        if self._prequantized:
            return OnQuantizedBase(model, self._prequantized.bits, only=self._prequantized)
        return ActiveSet(model)

    def for_source(self, source: ModelSource) -> Self:
        found = source.prequantized
        has_other_bits = found and self.quantize and _BITS[self.quantize] != found.bits
        # Rounding would spoil an earlier adapter that is merged in.
        kept = None if has_other_bits or source.adapters else found
        if kept == self._prequantized and not self.init_from:
            return self
        tuning = replace(self)  # this reads `init_from` again, which may have been written since
        tuning._prequantized = kept  # type: ignore[assignment]
        return tuning

    def as_in_0_1(self) -> Self:
        released = copy.copy(self)
        released._leaves_targets_to_peft = True
        return released

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if self.init_from is None:  # as in the checkpoints of 0.1.0, which are compared with this
            del description["init_args"]["init_from"]
        return description

    def apply(self, model: PreTrainedModel, new_tokens: list[int]) -> PreTrainedModel:
        self._require_modules(model)
        try:
            if self.init_from:
                model = self._with_saved_adapter(model, self.init_from, new_tokens)
            else:
                model = self._with_new_adapter(model, new_tokens)
        except UserError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(f"LoRA: {first_line(error)}") from error
        accumulate_in_place(model)
        return model

    def _with_saved_adapter(self, model: PreTrainedModel, folder: str, new_tokens: list[int]) -> PreTrainedModel:
        saved = SavedAdapter.read(folder, model)
        config = saved.config
        saved.require_same_layers(model, self.target_modules, self.exclude_modules, self.modules_to_save)
        config.lora_dropout = self.dropout
        trained = [*(config.modules_to_save or []), *matching(config.target_modules, text_names(model))]
        saved.add_token_rows(self._token_rows(model, new_tokens, trained) or {})
        return saved.load_into(_adapted(model, config))

    def _with_new_adapter(self, model: PreTrainedModel, new_tokens: list[int]) -> PreTrainedModel:
        trained = [*(self.modules_to_save or []), *_listed(self.target_modules)]
        settings = {
            "r": self.r,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "target_modules": self.target_modules,
            "exclude_modules": self.exclude_modules,
            "modules_to_save": self.modules_to_save,
            "use_rslora": self.use_rslora,
            "use_dora": self.use_dora,
            "bias": self.bias,
            "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
            "trainable_token_indices": self._token_rows(model, new_tokens, trained),
        }
        config = LoraConfig(**settings | (self.peft_options or {}), task_type="CAUSAL_LM")
        left_out = {} if self._leaves_targets_to_peft else choose_targets(config, model)
        chosen = config.target_modules
        model = _adapted(model, config)
        if EXPERTS in left_out:
            # peft shortens the names, and when it loads the adapter it would take the short ones for the experts' too.
            model.active_peft_config.target_modules = chosen
        model.left_out_of_lora = left_out
        return model

    def summary(self, model: PreTrainedModel) -> str:
        return describe_targets(model, getattr(model, "left_out_of_lora", {}))

    def merged(self, model: PreTrainedModel) -> PreTrainedModel:
        return merge_lora(cpu_copy(model))  # in fp32, which does not round the adapter's changes away

    def save_adapter(self, model: PreTrainedModel, folder: Path) -> None:
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card

    def _require_modules(self, model: PreTrainedModel) -> None:
        """peft ignores a name that matches nothing, as long as another name matches."""
        names = [name for name, _ in model.named_modules()]
        names += [alias for aliases in text_names(model).values() for alias in aliases]
        layers = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
        for setting in ("target_modules", "modules_to_save"):
            for wanted in _listed(getattr(self, setting)):
                require(
                    any(_matches(name, wanted) for name in names),
                    f'LoRA\'s {setting}: the model has no "{wanted}"; its layers are {", ".join(sorted(layers))}',
                )

    def _token_rows(self, model: PreTrainedModel, tokens: list[int], asked: list[str]) -> dict[str, list[int]] | None:
        """The rows to train in the embeddings and the head, unless those are among the modules `asked` to train."""
        if not tokens:
            return None
        embeddings = model.get_input_embeddings()
        head = model.get_output_embeddings()
        is_tied = embeddings.weight is head.weight
        names = [name for name, module in model.named_modules() if module in (embeddings, head)]
        aliases = text_names(model)
        frozen = [name for name in names if not any(_matches(one, wanted) for one in aliases[name] for wanted in asked)]
        if not frozen:
            return None
        if is_tied and frozen != names:
            terminal.warn(f"the rows of new tokens in {frozen[0]} stay untrained; add it to LoRA's modules_to_save")
            return None
        terminal.note(f"LoRA also trains the embeddings of {terminal.counted(len(tokens), 'token')} new to the model")
        # peft itself ties a tied head to the embeddings' rows.
        return dict.fromkeys(frozen[:1] if is_tied else frozen, tokens)


def _adapted(model: PreTrainedModel, config: LoraConfig) -> PreTrainedModel:
    for name, module in model.named_modules():
        if any(_matches(name, wanted) for wanted in config.modules_to_save or []):
            dequantize_weights(module)  # it trains, though the base's files may have it quantised
    return get_peft_model(model, config)


def _listed(modules: list[str] | str | None) -> list[str]:
    """The names in a list. A string is a regular expression, which peft checks itself."""
    return modules if isinstance(modules, list) else []


def _matches(name: str, wanted: str) -> bool:
    return name == wanted or name.endswith(f".{wanted}")
