"""What training asks of the strategy that runs it, with the answers for one device."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.model.forward import Forward
from lit_llm.model.layers import streamed
from lit_llm.model.working_weights import working_weights
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.trainer_settings import ShardingDegrees, TrainerSettings

Result = TypeVar("Result")


class Backend:
    """The whole model on one device. Each strategy's backend overrides what differs.

    Attributes:
        name: For messages. No code tests it.
        shards: Whether each rank holds only a part of the model's state.
        shards_quantized: Whether it can shard quantised weights too.
        has_whole_logits: Whether a rank can make all of a target token's logits by itself.
        can_skip_steps_on_device: Whether the optimizer's own step runs, so that a flag on the device can cancel it.
    """

    name = "one device"
    shards = False
    shards_quantized = False
    has_whole_logits = True
    supports_compile = True
    can_skip_steps_on_device = True

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    # Where this rank is.

    @property
    def device(self) -> torch.device:
        return self.strategy.root_device

    @property
    def precision(self) -> str:
        return self.strategy.precision_plugin.precision

    @property
    def scales_loss(self) -> bool:
        return getattr(self.strategy.precision_plugin, "scaler", None) is not None

    @property
    def ranks(self) -> int:
        return getattr(self.strategy, "world_size", 1)

    @property
    def data_rank(self) -> int:
        """This rank's place among those that get different examples."""
        return 0

    @property
    def data_ranks(self) -> int:
        return 1

    @property
    def averaging_ranks(self) -> int:
        """The number of ranks over which gradients are averaged."""
        return self.data_ranks

    @property
    def pipeline_stages(self) -> int:
        return 1

    # Before any weight is loaded.

    def check(self, settings: ModuleSettings, trainer_settings: TrainerSettings) -> None:
        """Refuse what this strategy alone cannot do."""

    def own_optimizer_problem(self) -> str:
        """For a backend that shards."""
        problem = f"{self.name} cannot shard an optimizer or a scheduler from your own configure_optimizers"
        return f"{problem}; use model.optimizer and model.schedule, or ddp"

    def degrees(self, trainer_settings: TrainerSettings) -> ShardingDegrees:
        return ShardingDegrees(trainer_settings.ranks)

    # The models.

    def materialize(self, policy: Policy) -> None:
        """Take a policy from the CPU."""
        policy.place(self.device)

    def rewrap(self) -> None:
        """Called whenever the set of trainable weights may have changed."""

    def model_to_check(self, policy: Policy) -> AbstractContextManager[PreTrainedModel]:
        """Context with a model on which the self-check can compare kernels."""
        return nullcontext(policy.model)

    def adapt(self, forward: Forward) -> Forward:
        """The forward to train with, given the one that the self-check chose for one device."""
        return forward

    def holding_frozen(self, frozen: Policy, saves_memory: bool) -> AbstractContextManager:
        """Context in which a second model can run for a while: whole on the device, or streamed layer by layer."""
        if (self.shards or saves_memory) and not frozen.tuning.quantizes:  # quantised weights cannot be streamed
            return streamed(frozen.model, self.device, frozen.settle)
        frozen.place(self.device)
        return nullcontext()

    def shard_frozen(self, frozen: Policy) -> None:
        """Take a second model that stays for the whole run from the CPU. Only a backend that shards has to."""

    def load_weights(self, policy: Policy, weights: dict[str, Tensor]) -> None:
        """Only a backend that shards has to do this itself."""
        raise NotImplementedError

    def gather_policy(self, policy: Policy) -> Policy | None:
        """On the first rank, the policy in one piece. Every rank must call this."""
        return policy if self.strategy.is_global_zero else None

    # A step.

    def autocast(self) -> AbstractContextManager:
        return self.strategy.precision_plugin.forward_context()

    def working_weights(self, model: PreTrainedModel, with_frozen_linears: bool) -> AbstractContextManager:
        """Under bf16-mixed, the context in which `model` computes in bf16. A strategy that shards casts by itself."""
        if self.precision != "bf16-mixed" or self.shards:
            return nullcontext()
        return working_weights(model, with_frozen_linears=with_frozen_linears)

    def trained_weights(self, policy: Policy, names: list[str]) -> list[Any]:
        """The tensors that this rank's optimizer updates for these names."""
        return [policy.active.trainable[name] for name in names]

    @property
    def keeps_gradients(self) -> bool:
        """Whether gradients are zeroed between steps, and not dropped."""
        return False

    def run_micro_batches(self, forward_backward: Callable[[], Result], count: int) -> Result:
        """Accumulate the gradients of a step's micro-batches."""
        for _ in range(count - 1):
            forward_backward()
        return forward_backward()

    def next_loss(self, waiting: deque[Batch], loss: Callable[[Batch], Tensor]) -> Tensor:
        """The tensor from which one call of `forward_backward` goes backward."""
        return loss(waiting.popleft())

    def from_last_stage(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """A step's metrics, which in a pipeline only the last stage has seen."""
        return values

    def call(self, work: Callable[[], Result]) -> Result:
        """Run the policy outside Lightning's steps."""
        return work()

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over the ranks that get different examples."""
        return self.reduce_all_ranks(values, "sum")

    def reduce_all_ranks(self, values: Tensor, operation: str) -> Tensor:
        return self.strategy.reduce(values, reduce_op=operation)

    def gradient_norm(self, optimizer: Optimizer) -> Tensor | None:
        """The norm of the whole model's gradient, or None from a backend that clips within its step."""
        return torch.nn.utils.get_total_norm([weight.grad for weight in with_gradients(optimizer)])

    def applied_norm(self) -> float:
        """From such a backend, that norm after the step."""
        raise NotImplementedError


def with_gradients(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
