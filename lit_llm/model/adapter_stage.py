"""What one adapter changes in its base, in a form that can be combined with other adapters."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

ADAPTER = "default"  # peft's name for a model's only adapter
_WRAPPING = re.compile(
    rf"^base_model\.model\.|\.(base_layer|original_module|token_adapter|modules_to_save\.{ADAPTER})\b"
)


@dataclass(frozen=True)
class LowRank:
    """Turns a weight W into `row_scale * (W + up @ down)`. The tensors are in fp32, on the CPU.

    Attributes:
        down: [experts, rank, inputs]. Only stacked experts have more than one matrix.
        up: [experts, outputs, rank], with the adapter's scaling.
        row_scale: [outputs], for DoRA.
        is_linear: Whether W is a linear layer's.
        is_parameter: Whether peft adapts W itself, and not its module.
    """

    down: Tensor
    up: Tensor
    row_scale: Tensor | None
    is_linear: bool
    is_parameter: bool

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    def then(self, later: Self) -> "LowRank":
        """Both changes as one, exactly: d(W + BA) + B'A' is d(W + BA + (B' / d)A')."""
        up = later.up if self.row_scale is None else later.up / self.row_scale[:, None]
        scales = [scale for scale in (self.row_scale, later.row_scale) if scale is not None]
        return LowRank(
            down=torch.cat([self.down, later.down], dim=1),
            up=torch.cat([self.up, up], dim=2),
            row_scale=torch.stack(scales).prod(0) if scales else None,
            is_linear=self.is_linear,
            is_parameter=self.is_parameter,
        )


@dataclass
class AdapterStage:
    """By the names that the base has without any adapter.

    Attributes:
        low_rank: For each module or parameter.
        token_rows: For the embeddings or the head, the new row of each token id.
        in_full: The modules that are changed in any other way.
        has_biases: Whether the base's biases are changed.
    """

    low_rank: dict[str, LowRank] = field(default_factory=dict)
    token_rows: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    in_full: set[str] = field(default_factory=set)
    has_biases: bool = False

    @classmethod
    @torch.no_grad()
    def of(cls, adapted: PeftModel, saved_keys: Collection[str] = ()) -> Self:
        """`saved_keys` are those of the adapter's file, which may also hold weights of the base."""
        stage = cls()
        config = adapted.active_peft_config
        stage.has_biases = getattr(config, "bias", "none") != "none" or getattr(config, "lora_bias", False)
        for path, module in adapted.named_modules():
            name = base_name(path)
            if isinstance(module, TrainableTokensWrapper):
                stage._add_rows(name, module.token_adapter)
            elif isinstance(module, ModulesToSaveWrapper):
                stage.in_full.add(name)
            elif _is_low_rank(module, config):
                key = f"{name}.{module.parameter_name}" if isinstance(module, ParamWrapper) else name
                stage.low_rank[key] = _low_rank(module)
            elif isinstance(module, BaseTunerLayer) and not path.endswith(".token_adapter"):
                stage.in_full.add(name)
        weights = dict(adapted.named_parameters(remove_duplicate=False))
        saved = {weights[key] for key in saved_keys if key in weights and "bias" not in key}
        stage.in_full |= {base_name(key).rpartition(".")[0] for key, weight in weights.items() if weight in saved}
        return stage

    def _add_rows(self, name: str, layer: Any) -> None:
        if not layer.tied_adapter:  # a tied head has the embeddings' rows
            rows = _plain(layer.trainable_tokens_delta[ADAPTER])
            self.token_rows[name] = dict(zip(layer.token_indices[ADAPTER], rows, strict=True))

    def then(self, later: Self) -> "AdapterStage":
        low_rank = dict(self.low_rank)
        for name, change in later.low_rank.items():
            low_rank[name] = low_rank[name].then(change) if name in low_rank else change
        ends = self.token_rows | later.token_rows
        rows = {name: self.token_rows.get(name, {}) | later.token_rows.get(name, {}) for name in ends}
        return AdapterStage(low_rank, rows, self.in_full | later.in_full, self.has_biases or later.has_biases)

    def renamed(self, rename: Callable[[str], str]) -> "AdapterStage":
        return AdapterStage(
            low_rank={rename(name): change for name, change in self.low_rank.items()},
            token_rows={rename(name): rows for name, rows in self.token_rows.items()},
            in_full=set(map(rename, self.in_full)),
            has_biases=self.has_biases,
        )


def base_name(name: str) -> str:
    """The name of a module or weight of a peft model, without peft's wrappers."""
    return _WRAPPING.sub("", name)


def keeps_base(init_lora_weights: bool | str) -> bool:
    """PiSSA and its like change the base's weights, each time that the adapter is loaded."""
    return init_lora_weights in (True, False, "gaussian", "orthogonal", "eva")


def _is_low_rank(module: nn.Module, config: Any) -> bool:
    if not isinstance(module, lora.Linear | lora.Embedding | ParamWrapper) or not keeps_base(config.init_lora_weights):
        return False
    return not module.lora_variant or (config.use_dora and isinstance(module, lora.Linear))


def _low_rank(layer: Any) -> LowRank:
    if isinstance(layer, lora.Embedding):
        down = layer.lora_embedding_A[ADAPTER]
        up = layer.lora_embedding_B[ADAPTER]
    else:
        down = layer.lora_A[ADAPTER].weight
        up = layer.lora_B[ADAPTER].weight
    rank = layer.r[ADAPTER]
    down = _plain(down).unflatten(0, (-1, rank))
    up = _plain(up).unflatten(1, (rank, -1)).permute(2, 0, 1) * layer.scaling[ADAPTER]
    row_scale = None
    if ADAPTER in layer.lora_magnitude_vector:
        weight = _plain(layer.get_base_layer().weight)
        direction = (weight.T if layer.fan_in_fan_out else weight) + up[0] @ down[0]
        row_scale = _plain(layer.lora_magnitude_vector[ADAPTER].weight) / direction.norm(dim=1)
    return LowRank(down, up, row_scale, isinstance(layer, lora.Linear), isinstance(layer, ParamWrapper))


def _plain(weight: Tensor) -> Tensor:
    return weight.detach().clone().to("cpu", torch.float32)  # cloning also dequantises
