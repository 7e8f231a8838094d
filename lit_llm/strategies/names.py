"""From a strategy's name to the strategy, and from a strategy to its backend."""

from collections.abc import Callable
from functools import partial

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy

from lit_llm.errors import UserError
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.ddp import DDP, DDPBackend
from lit_llm.strategies.fsdp import FSDP
from lit_llm.strategies.sharded import Sharded
from lit_llm.strategies.zero import ZeRO

_BY_NAME: dict[str, Callable[[], Strategy]] = {
    "ddp": DDP,
    "ddp_find_unused_parameters_true": partial(DDP, find_unused_parameters=True),
    "fsdp": FSDP,
    "fsdp_cpu_offload": partial(FSDP, cpu_offload=True),
    "deepspeed": ZeRO,
    "deepspeed_stage_1": partial(ZeRO, 1),
    "deepspeed_stage_2": partial(ZeRO, 2),
    "deepspeed_stage_2_offload": partial(ZeRO, 2, offload_optimizer=True),
    "deepspeed_stage_3": partial(ZeRO, 3),
    "deepspeed_stage_3_offload": partial(ZeRO, 3, offload_optimizer=True, offload_parameters=True),
    "zero2": partial(ZeRO, 2),
    "zero3": partial(ZeRO, 3),
}
NAMES = ("auto", *_BY_NAME)


def named(strategy: str | Strategy) -> str | Strategy:
    """Any other name is left to Lightning."""
    return _BY_NAME[strategy]() if isinstance(strategy, str) and strategy in _BY_NAME else strategy


def backend_of(strategy: Strategy) -> Backend:
    if isinstance(strategy, Sharded):
        return strategy.backend
    if isinstance(strategy, SingleDeviceStrategy):
        return Backend(strategy)
    if isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy):
        return DDPBackend(strategy)
    raise UserError(
        f"Lightning's {type(strategy).__name__} cannot run lit-llm's steps; use lit_llm.FSDP() or lit_llm.ZeRO()"
    )
