"""Tensor parallelism: each layer's products are divided as the model's own plan says."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatch

from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from transformers import PreTrainedConfig

# A norm of each head sees only this rank's heads, so its gradient is a part of the whole.
_PER_HEAD = "replicated_with_grad_allreduce"
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise": RowwiseParallel,
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def plan_of(config: PreTrainedConfig) -> dict[str, str]:
    """The styles of a layer's parts, by their names within it. Experts are divided whole instead."""
    plan = (getattr(config, "base_model_tp_plan", None) or {}).items()
    return {key.partition(".*.")[2]: style for key, style in plan if ".*." in key and ".experts" not in key}


def obstacle(config: PreTrainedConfig) -> str | None:
    if not (plan := plan_of(config)):
        return "transformers has no tensor-parallel plan for it"
    unknown = [f"{name} ({style})" for name, style in plan.items() if style not in (*_STYLES, _PER_HEAD)]
    unknown += [name for name in plan if name.endswith("sinks")]
    return f"its plan divides {unknown[0]} in a way that is not supported" if unknown else None


def divide(layer: nn.Module, plan: dict[str, str], mesh: DeviceMesh) -> Iterator[nn.Parameter]:
    """Yields the weights that stay whole and get only a part of their gradient on each rank."""
    for name, module in list(layer.named_modules()):
        style = next((style for pattern, style in plan.items() if fnmatch(name, pattern)), None)
        if style == _PER_HEAD:
            yield from module.parameters()
        elif style is not None:
            for linear in _products(module, by_column=style.startswith("colwise")):
                parallelize_module(linear, mesh, _STYLES[style](), src_data_rank=None)


def _products(module: nn.Module, by_column: bool) -> list[nn.Module]:
    """Of an adapter's two factors, the one that has the divided side."""
    if not isinstance(module, LoraLayer):
        return [module]
    return [module.get_base_layer(), *(module.lora_B if by_column else module.lora_A).values()]
