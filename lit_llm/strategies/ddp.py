"""Data parallelism with the whole model on every rank."""

import gc
import weakref
from collections.abc import Callable
from datetime import timedelta

import lightning as L
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lit_llm.compat.distributed import set_ddp_ignored, unhook
from lit_llm.compat.lightning import ddp_arguments
from lit_llm.options import RecordsArguments
from lit_llm.strategies.backend import Backend, Result


class DDP(DDPStrategy, RecordsArguments):
    """Lightning's DDP, which also works as it is, without a second copy of the gradients."""

    def __init__(self, find_unused_parameters: bool = False, timeout_minutes: float = 30) -> None:
        """Every rank holds the whole model, and gradients are reduced once a step.

        Args:
            find_unused_parameters: For a model that leaves some of its trainable weights out of a forward pass.
            timeout_minutes: How long a rank waits for the others.
        """
        super().__init__(
            timeout=timedelta(minutes=timeout_minutes),
            find_unused_parameters=find_unused_parameters,
            gradient_as_bucket_view=True,
        )


class DataParallelBackend(Backend):
    """Every rank gets different examples."""

    strategy: DDPStrategy

    @property
    def data_rank(self) -> int:
        return self.strategy.global_rank

    @property
    def data_ranks(self) -> int:
        return self.strategy.world_size


class DDPBackend(DataParallelBackend):
    name = "ddp"

    @property
    def keeps_gradients(self) -> bool:
        """True if gradients are views of DDP's buckets, since dropped ones would return as copies.

        With `find_unused_parameters` they are dropped, so that the optimizer skips a weight that was not used.
        """
        arguments = ddp_arguments(self.strategy)
        return arguments.get("gradient_as_bucket_view", True) and not arguments.get("find_unused_parameters", False)

    def run_micro_batches(self, forward_backward: Callable[[], Result], count: int) -> Result:
        """Gradients are all-reduced once, after the last micro-batch."""
        with self.strategy.block_backward_sync():
            for _ in range(count - 1):
                forward_backward()
        return forward_backward()

    def rewrap(self) -> None:
        """Have DDP deal with only the weights that train now. Each rank has loaded the same frozen ones."""
        module = self.strategy.lightning_module
        assert module is not None
        frozen = [name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad]
        set_ddp_ignored(module, frozen)
        if self.keeps_gradients and module.trainer.state.fn == "fit":
            self._ask_for_bucket_views(module)
        if isinstance(self.strategy.model, DistributedDataParallel):
            # DDP fixes its buckets when it is made, so another active set needs another DDP.
            unhook(self.strategy.model)
            old_wrapper = weakref.ref(self.strategy.model)
            self.strategy.model = module
            if old_wrapper() is not None:  # its buckets must go first, but a collection can take longer than a step
                gc.collect()
            self.strategy.configure_ddp()

    def _ask_for_bucket_views(self, module: L.LightningModule) -> None:
        """A new DDP moves the gradients that it finds into its buckets. These take no memory until then."""
        ddp_arguments(self.strategy)["gradient_as_bucket_view"] = True
        for weight in module.parameters():
            weight.grad = weight.new_zeros(()).expand_as(weight) if weight.requires_grad else None
