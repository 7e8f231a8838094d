"""`export.merge_into`: an adapter that was trained on a quantised base, on the unquantised one."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from lit_llm import terminal
from lit_llm.errors import require
from lit_llm.export.comparison import ReferenceLogits, probe_rows
from lit_llm.export.options import ORIGINAL, ExportOptions
from lit_llm.model.layers import layers_of
from lit_llm.model.loading import ModelSource
from lit_llm.model.weight_files import quantization_of
from lit_llm.policy import Policy
from lit_llm.seeds import seeded
from lit_llm.tuning import LoRA, Tuning
from lit_llm.tuning.quantized import full_precision

# What rounding explains, as a share of a weight's norm. In 4 bits it changes about 0.1, and in 16 bits 0.002.
_EMBEDDINGS_LIMIT = 0.01
_LAYERS_LIMIT = 0.3


def check_merge_into(merge_into: str | None, source: ModelSource, tuning: Tuning) -> None:
    if merge_into is None:
        return
    is_quantized = isinstance(tuning, LoRA) and (tuning.quantize or source.prequantized)
    require(is_quantized, "export.merge_into is for LoRA on a quantised base, and this run is not that")
    if merge_into == ORIGINAL:
        advice = "set export.merge_into to the name or folder of the model that it was made from"
        require(not source.prequantized, f"{source.name} holds no unquantised weights; {advice}")
        return
    original = _original(merge_into, source)
    original.require_weights()
    require(not quantization_of(original.config), f"export.merge_into: {merge_into} is quantised itself")
    shapes = [{name: one.shape for name, one in it.meta_model().state_dict().items()} for it in (source, original)]
    require(shapes[0] == shapes[1], f"export.merge_into: {merge_into} has other layers than {source.name}")


def on_original_base(policy: Policy, options: ExportOptions, rows: list[list[int]], device: torch.device) -> Policy:
    """The policy whose adapter is to be merged: `policy` itself, unless `options` ask for another base."""
    if options.merge_into is None:
        return policy
    check_merge_into(options.merge_into, policy.source, policy.tuning)
    assert isinstance(policy.tuning, LoRA)
    source = _original(options.merge_into, policy.source)
    with seeded(0, "export"):
        original = Policy(source, replace(policy.tuning, quantize=None), policy.build, lazily=policy.is_mapped)
    _require_same_base(policy, original)
    trained = {name: weight for name, weight in policy.model.named_parameters() if name not in policy.unsaved}
    original.assign({name: one.detach().cpu() for name, one in (trained | original.buffers()).items()})
    moved = copy.copy(policy)
    moved.model = original.unpacked().model.eval()
    if options.compare:
        reference = ReferenceLogits(policy.model, probe_rows(policy.source.tokenizer, rows, []), device)
        terminal.note(f"The unquantised base changes the trained model: {reference.difference(moved.model)}")
    return moved


def _original(merge_into: str, source: ModelSource) -> ModelSource:
    if merge_into == ORIGINAL:
        return replace(source)
    return replace(
        source, pretrained=str(Path(merge_into).expanduser()), revision=None, tokenizer_source=source.tokenizer
    )


def _require_same_base(policy: Policy, original: Policy) -> None:
    """Compare the first two frozen matrices with the original's: as a rule, the embeddings and a quantised one."""
    weights = dict(policy.model.named_parameters())
    names = [name for name, weight in weights.items() if name in policy.unsaved and weight.ndim == 2]
    in_layers = set(layers_of(policy.model).parameters())
    for name in names[:2]:
        expected = original.model.get_parameter(name).detach().float()
        distance = (full_precision(weights[name]).to("cpu", torch.float32) - expected).norm() / expected.norm()
        limit = _LAYERS_LIMIT if weights[name] in in_layers else _EMBEDDINGS_LIMIT
        problem = f"export.merge_into: {policy.source.name} is not a quantised {original.source.name}"
        require(distance <= limit, f"{problem}, as their weights differ by {distance:.0%}")
