"""Saves the adapters of several stages as one, which gives on the base what they give one after another."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_llm.errors import require
from lit_llm.model.adapter_stage import ADAPTER, AdapterStage, base_name
from lit_llm.model.towers import is_within


def save_combined(
    stage: AdapterStage,
    meta_model: PreTrainedModel,
    scaling: float,
    merged: Callable[[], dict[str, Tensor]],
    folder: Path,
) -> None:
    """Write `stage` as an adapter for the base that has the shape of `meta_model`.

    Args:
        scaling: The alpha / r of every layer. A reader that ignores per-layer ranks then still scales each rightly.
        merged: Gives the trained model's state dict. It is called only if low-rank factors and rows do not suffice.
    """
    has_dora = any(change.row_scale is not None for change in stage.low_rank.values())
    stage = _expressible(stage, meta_model, has_dora)
    require(
        stage.low_rank,
        "no layer of the stages is low-rank, so they cannot be one adapter; write the model with `lit-llm export`",
    )
    config = _config(stage, meta_model, scaling, has_dora)
    targets = config.target_modules
    adapted = get_peft_model(meta_model, config)
    adapted.active_peft_config.target_modules = targets  # peft's short names could be taken for those of experts
    final = merged() if has_dora or stage.in_full or stage.has_biases else {}
    state = {key: final[base_name(key)] for key in adapted.state_dict() if base_name(key) in final}
    state |= _adapter_weights(adapted, stage, scaling, final)
    adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card


def _expressible(stage: AdapterStage, model: PreTrainedModel, has_dora: bool) -> AdapterStage:
    """peft changes a module in one way only. One that the stages change in several ways is saved in full."""
    owners = {key: key.rpartition(".")[0] if one.is_parameter else key for key, one in stage.low_rank.items()}
    in_full = stage.in_full | (stage.token_rows.keys() & stage.low_rank.keys())
    if has_dora:  # it is on for all layers or for none
        in_full |= {owners[key] for key, change in stage.low_rank.items() if not change.is_linear}
    names = {module: name for name, module in model.named_modules()}
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    ends = {names[embeddings], names[head]}
    # peft gives a tied head the embeddings' rows, which is right only if nothing else has changed either of them.
    has_other_change = names[head] in stage.token_rows or ends & {*in_full, *stage.low_rank}
    if embeddings.weight is head.weight and stage.token_rows and has_other_change:
        in_full |= ends
    return replace(
        stage,
        low_rank={key: change for key, change in stage.low_rank.items() if not is_within(key, in_full)},
        token_rows={name: rows for name, rows in stage.token_rows.items() if not is_within(name, in_full)},
        in_full={name for name in in_full if not is_within(name.rpartition(".")[0], in_full)},
    )


def _config(stage: AdapterStage, model: PreTrainedModel, scaling: float, has_dora: bool) -> LoraConfig:
    ranks = {key: change.rank for key, change in stage.low_rank.items()}
    ((usual, _),) = Counter(ranks.values()).most_common(1)
    others = {re.escape(key): rank for key, rank in ranks.items() if rank != usual}
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=usual,
        lora_alpha=_whole_if_possible(scaling * usual),
        rank_pattern=others,
        alpha_pattern={key: _whole_if_possible(scaling * rank) for key, rank in others.items()},
        target_modules=[key for key, change in stage.low_rank.items() if not change.is_parameter],
        target_parameters=[key for key, change in stage.low_rank.items() if change.is_parameter] or None,
        modules_to_save=sorted(stage.in_full) or None,
        trainable_token_indices={name: list(rows) for name, rows in stage.token_rows.items()} or None,
        bias="all" if stage.has_biases else "none",
        use_dora=has_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _whole_if_possible(alpha: float) -> float:
    return int(alpha) if alpha == int(alpha) else alpha


def _adapter_weights(
    adapted: PeftModel, stage: AdapterStage, scaling: float, final: dict[str, Tensor]
) -> dict[str, Tensor]:
    """By the keys of the state dict of `adapted`."""
    weights = {}
    for path, layer in adapted.named_modules():
        name = base_name(path)
        if path.endswith(".token_adapter") and name in stage.token_rows:
            weights[f"{path}.trainable_tokens_delta.{ADAPTER}"] = torch.stack(list(stage.token_rows[name].values()))
        if not isinstance(layer, lora.LoraLayer):
            continue
        change = stage.low_rank[f"{name}.{layer.parameter_name}" if isinstance(layer, ParamWrapper) else name]
        key = f"lora_embedding_{{}}.{ADAPTER}" if isinstance(layer, lora.Embedding) else f"lora_{{}}.{ADAPTER}.weight"
        weights[f"{path}.{key.format('A')}"] = change.down.flatten(0, 1)
        weights[f"{path}.{key.format('B')}"] = change.up.permute(1, 2, 0).flatten(1) / scaling
        if ADAPTER in layer.lora_magnitude_vector:
            magnitude = final[f"{name}.weight"].norm(dim=0 if layer.fan_in_fan_out else 1)
            sign = 1 if change.row_scale is None else change.row_scale.sign()
            weights[f"{path}.lora_magnitude_vector.{ADAPTER}.weight"] = sign * magnitude
    return weights
