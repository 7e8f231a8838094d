"""What a module asks of whatever runs it, with the answers for one device and for DDP."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies import Strategy as LightningStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lit_llm.batch import Batch
from lit_llm.errors import require
from lit_llm.model.forward import Forward
from lit_llm.policy import Policy
from lit_llm.trainer_settings import ShardingDegrees, TrainerSettings

Result = TypeVar("Result")


class Backend:
    """Every rank has the whole model. The strategies that shard it are engines themselves, and override this.

    Attributes:
        name: The strategy's row in the table of `support`.
    """

    name = "ddp"
    shards = False
    pipeline_stages = 1

    def __init__(self, strategy: LightningStrategy) -> None:
        self.strategy = strategy

    @property
    def data_rank(self) -> int:
        """This rank's place among those that get different examples."""
        return getattr(self.strategy, "global_rank", 0)

    @property
    def data_ranks(self) -> int:
        return getattr(self.strategy, "world_size", 1)

    @property
    def averaging_ranks(self) -> int:
        """The ranks over which gradients are averaged."""
        return self.data_ranks

    @property
    def keeps_gradients(self) -> bool:
        """Whether gradients are views of DDP's buckets. They are then zeroed: dropped ones would return as copies.

        With `find_unused_parameters` they are dropped, so that the optimizer passes over a weight that was not used.
        """
        if self.shards or not isinstance(self.strategy, DDPStrategy):
            return False
        options = self.strategy._ddp_kwargs
        return options.get("gradient_as_bucket_view", True) and not options.get("find_unused_parameters", False)

    def check(self, module: Any, trainer_settings: TrainerSettings) -> None:
        """Refuse what this strategy alone cannot do, before any weight is loaded."""

    def degrees(self, trainer_settings: TrainerSettings) -> ShardingDegrees:
        return ShardingDegrees(trainer_settings.ranks)

    def adapt(self, forward: Forward) -> Forward:
        """The route to score by, given the one that the self-check found for the model on one device."""
        return forward

    def to_optimize(self, policy: Policy) -> list[tuple[list[Any], bool]]:
        """Lists of weights for the optimizer, each with whether it decays."""
        lists = [[policy.active.trainable[name] for name in names] for names in policy.groups]
        return list(zip(lists, (True, False), strict=True))

    def run_passes(self, one_pass: Callable[[], Result], count: int) -> Result:
        """A step's forward and backward passes, with gradients reduced once."""
        with self.strategy.block_backward_sync() if isinstance(self.strategy, ParallelStrategy) else nullcontext():
            for _ in range(count - 1):
                one_pass()
        return one_pass()

    def next_pass(self, waiting: deque[Batch], loss: Callable[[Batch], Tensor]) -> Tensor:
        """What one of those passes is to go backward from."""
        return loss(waiting.popleft())

    def from_last_stage(self, sums: Result) -> Result:
        """A step's metrics, which in a pipeline only the last stage has seen."""
        return sums

    def call(self, work: Callable[[], Result]) -> Result:
        """Run the model outside Lightning's steps."""
        return work()

    def summed(self, values: Tensor) -> Tensor:
        """The sum over the ranks that get different examples."""
        return self.strategy.reduce(values, reduce_op="sum")

    def gradient_norm(self, optimizer: Optimizer) -> Tensor | None:
        """The norm of the whole model's gradient, or None from an engine that finds it and clips within its step."""
        return torch.nn.utils.get_total_norm([weight.grad for weight in with_gradients(optimizer)])

    def applied_norm(self) -> float:
        """From such an engine, that norm after the step."""
        raise NotImplementedError

    def follow(self, module: L.LightningModule) -> None:
        """Have DDP deal with only the weights that train now. Each rank has loaded the same frozen ones."""
        frozen = [name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, frozen)
        for weight in module.parameters():
            vars(weight).pop("_ddp_ignored", None)
        if self.keeps_gradients and module.trainer.state.fn == "fit":
            self._ask_for_bucket_views(module)
        if isinstance(self.strategy.model, DistributedDataParallel):
            # DDP fixes its buckets when it is made, so another active set needs another DDP.
            self.strategy.model._remove_autograd_hooks()
            self.strategy.model = module
            gc.collect()
            cast(DDPStrategy, self.strategy).configure_ddp()

    def _ask_for_bucket_views(self, module: L.LightningModule) -> None:
        """A new DDP moves the gradients that it finds into its buckets. These take no memory until then."""
        cast(DDPStrategy, self.strategy)._ddp_kwargs["gradient_as_bucket_view"] = True
        for weight in module.parameters():
            weight.grad = weight.new_zeros(()).expand_as(weight) if weight.requires_grad else None

    def load_weights(self, policy: Policy, weights: dict[str, Tensor]) -> None:
        """Only an engine that shards has to do this itself."""
        raise NotImplementedError

    def whole(self, policy: Policy) -> Policy | None:
        """On the first rank, the policy in one piece. Every rank must call this."""
        return policy if self.strategy.is_global_zero else None


def with_gradients(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def backend_of(strategy: LightningStrategy) -> Backend:
    if isinstance(strategy, Backend):
        return strategy
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy),
        f"Lightning's {type(strategy).__name__} cannot run lit-llm's steps; use lit_llm.FSDP() or lit_llm.ZeRO()",
    )
    return Backend(strategy)
