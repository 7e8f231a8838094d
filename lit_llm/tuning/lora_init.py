"""Starts LoRA from a saved adapter, to go on training it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from torch import Tensor
from transformers import PreTrainedModel

from lit_llm.errors import require
from lit_llm.model.adapter_folders import read_config
from lit_llm.model.adapter_merge import names_in_whole, view_for_adapter
from lit_llm.model.adapter_stage import keeps_base
from lit_llm.model.projector import BESIDE_AN_ADAPTER, read_tensors
from lit_llm.model.projector import NAME as PROJECTOR
from lit_llm.tuning.lora_config import matching
from lit_llm.tuning.lora_targets import text_names

_SETTING = "LoRA's init_from"
_PREFIX = "base_model.model."
_DOWN_KEYS = ("lora_A.weight", "lora_embedding_A")
_MERGE_INSTEAD = "list it under model.adapters instead"


def saved_config(folder: str) -> LoraConfig:
    kind = read_config(folder, _SETTING).get("peft_type")
    require(kind == "LORA", f"{_SETTING}: {folder} is an adapter of the type {kind}, not LORA; {_MERGE_INSTEAD}")
    config = LoraConfig.from_pretrained(folder)
    init = config.init_lora_weights
    require(keeps_base(init), f"{_SETTING}: {folder} changes its base, by {init}; {_MERGE_INSTEAD}")
    return config


@dataclass
class SavedAdapter:
    """A config and weights, by the names that the model has, even if they were saved for its text model alone."""

    folder: str
    config: LoraConfig
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, folder: str, model: PreTrainedModel) -> Self:
        config = saved_config(folder)
        config.inference_mode = False
        config.init_lora_weights = True
        config.base_model_name_or_path = None
        config.revision = None
        config.task_type = "CAUSAL_LM"
        names = text_names(model)
        rows = config.trainable_token_indices
        if isinstance(rows, list):
            rows = {name: rows for name, module in model.named_modules() if module is model.get_input_embeddings()}
        rows = {name: ids for wanted, ids in (rows or {}).items() for name in matching([wanted], names)}
        config.trainable_token_indices = None if model.device.type == "meta" else rows or None

        view = view_for_adapter(model, folder)
        rename = names_in_whole(model, view)
        if view is not None:
            config.target_modules = set(matching(config.target_modules, names))
            config.exclude_modules = set(matching(config.exclude_modules, names)) or None
            config.modules_to_save = matching(config.modules_to_save, names) or None
            config.target_parameters = list(map(rename, config.target_parameters or [])) or None
        saved = load_peft_weights(folder, device="cpu")
        return cls(folder, config, {_PREFIX + rename(key.removeprefix(_PREFIX)): one for key, one in saved.items()})

    def require_same_layers(
        self,
        model: PreTrainedModel,
        targets: list[str] | str,
        excluded: list[str] | str | None,
        to_save: list[str] | None,
    ) -> None:
        """These settings may be left out, or choose the layers that the adapter has."""
        names = text_names(model)
        left_out = set(matching(excluded, names))
        adapted = {name for name in names if any(f"{_PREFIX}{name}.{key}" in self.weights for key in _DOWN_KEYS)}
        adapted = {name for name in adapted if hasattr(model.get_submodule(name), "weight")}  # not stacked experts
        agreements = {
            "target_modules": targets == "all-linear" or set(matching(targets, names)) - left_out == adapted,
            "exclude_modules": not left_out & adapted,
            "modules_to_save": not to_save or matching(to_save, names) == matching(self.config.modules_to_save, names),
        }
        for setting, agrees in agreements.items():
            require(agrees, f"LoRA's {setting} chooses other layers than {self.folder} has; leave it out")

    def add_token_rows(self, rows: dict[str, list[int]]) -> None:
        """Train these rows too. They follow the adapter's own."""
        own = self.config.trainable_token_indices or {}
        both = {name: list(dict.fromkeys([*own.get(name, []), *rows.get(name, [])])) for name in own | rows}
        self.config.trainable_token_indices = both or None

    def load_into(self, adapted: PeftModel) -> PeftModel:
        """That the weights fit is the model source's check, which needs no weights of the base."""
        if adapted.device.type == "meta":
            return adapted
        weights = dict(self.weights)
        initial = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        for key, rows in initial.items():
            if key.endswith("trainable_tokens_delta"):
                saved = weights.get(key, rows[:0])
                weights[key] = torch.cat([saved.to(rows), rows[len(saved) :]])
        # peft may save the embeddings beside an adapter. They would be frozen here, and so lost from the export.
        for key, weight in adapted.state_dict().items():
            if key in weights and key not in initial:
                self._require_unchanged(key, weights.pop(key), weight)
        beside = Path(self.folder) / BESIDE_AN_ADAPTER
        for key in read_tensors(beside) if beside.is_file() else ():
            require(PROJECTOR in key, f"{_SETTING}: {beside} changes the base's {key}; {_MERGE_INSTEAD}")
        set_peft_model_state_dict(adapted, weights)
        return adapted

    def _require_unchanged(self, key: str, saved: Tensor, weight: Tensor) -> None:
        is_same = saved.shape == weight.shape and torch.allclose(saved.float(), weight.float(), rtol=2**-7, atol=1e-6)
        require(is_same, f"{_SETTING}: {self.folder} changes the base's {key.removeprefix(_PREFIX)}; {_MERGE_INSTEAD}")
