"""What the strategies that shard the model share: above all, checkpoints that fit any layout."""

import copy
import heapq
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel

from lit_llm.checkpoint import io as checkpoint_files
from lit_llm.checkpoint.format import Checkpoint, as_module_state
from lit_llm.checkpoint.saved_policy import SavedPolicy
from lit_llm.compat.distributed import default_timeout
from lit_llm.compat.lightning import collective_timeout, set_device
from lit_llm.model.layers import excerpt, streamed
from lit_llm.model.spilling import spill, spilling
from lit_llm.options import RecordsArguments
from lit_llm.policy import Policy
from lit_llm.strategies.ddp import DataParallelBackend


class ShardedBackend(DataParallelBackend):
    name = "a sharding strategy"
    shards = True
    supports_compile = False
    can_skip_steps_on_device = False
    strategy: "Sharded"

    def materialize(self, policy: Policy) -> None:
        """The strategy shards it when Lightning sets the strategy up."""
        self.strategy.policy = policy

    @contextmanager
    def model_to_check(self, policy: Policy) -> Iterator[PreTrainedModel]:
        """Whether a kernel is exact depends on the kinds of layers, so one of each will do, and one at a time."""
        model = excerpt(policy.model)
        with streamed(model, self.device, policy.settle):
            yield model

    def shard_frozen(self, frozen: Policy) -> None:
        """Whole on the device, unless the strategy shards the policy's weights too."""
        frozen.place(self.device)

    @torch.no_grad()
    def load_weights(self, policy: Policy, weights: dict[str, Tensor]) -> None:
        for name, buffer in policy.buffers().items():
            buffer.copy_(weights[name])
        for name, *_ in policy.aliases:
            if name in weights:
                self.strategy.scatter(name, weights[name])

    def gather_policy(self, policy: Policy) -> Policy | None:
        with spilling():
            weights = self.strategy.gather_weights(receiver_of=lambda _: 0)
        if not self.strategy.is_global_zero:
            return None
        return SavedPolicy.of(policy).mapped(weights, self.device, trust_remote_code=policy.source.trust_remote_code)


class Sharded(DDPStrategy, RecordsArguments):
    """Takes from DDP only how processes start and talk.

    To save, each tensor is sent to the one rank that writes it, which keeps it in CPU memory until then. So a
    checkpoint has a part from each rank, but whole tensors, which any other layout can map and slice.
    """

    policy: Policy

    def __init__(self, timeout_minutes: float) -> None:
        super().__init__(timeout=timedelta(minutes=timeout_minutes))
        self.backend = ShardedBackend(self)
        self._checkpoint_to_load: Mapping[str, Any] | None = None

    @abstractmethod
    def shard(self, trainer: L.Trainer) -> None:
        """Move the model from the CPU to the devices, a layer at a time, and if fitting make its optimizer."""

    @abstractmethod
    def gather(self, name: str, moment: str | None = None) -> Tensor:
        """A whole weight, or the `moment` that the optimizer has for it. Every rank must call this."""

    def gather_to(self, receiver: int, name: str, moment: str | None = None) -> Tensor | None:
        """As `gather`, but on the CPU of the rank `receiver`. The others get None, so an override can spare them."""
        whole = self.gather(name, moment)
        return whole.to("cpu", copy=True) if self.global_rank == receiver else None

    @abstractmethod
    def scatter(self, name: str, whole: Tensor, moment: str | None = None) -> None:
        """The reverse of `gather`. Every rank has `whole`, mapped from a file."""

    @abstractmethod
    def local_optimizer(self) -> Optimizer:
        """The torch optimizer that has this rank's shards."""

    @abstractmethod
    def prepare_state(self, counters: dict[str, Any]) -> None:
        """Give it a state with these `counters`, and room for the moments."""

    def setup(self, trainer: L.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        set_device(trainer.lightning_module, self.root_device)
        self.shard(trainer)
        self.setup_precision_plugin()
        if self._checkpoint_to_load is not None:
            super().load_model_state_dict(self._checkpoint_to_load)
            self._checkpoint_to_load = None

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """The model is built on the CPU, where Lightning would build it on the device."""
        with spilling():
            yield
            self.barrier()  # the slowest rank still finds the files that the fastest has spilled

    def creating_groups(self) -> AbstractContextManager:
        """Context in which new process groups get this strategy's timeout."""
        return default_timeout(collective_timeout(self))

    def teardown(self) -> None:
        """The shards stay where they are, for the export."""
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            if part is not None:
                part.teardown()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning calls this before `setup`, so that the checkpoint can decide how the model is built."""
        self._checkpoint_to_load = checkpoint

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return as_module_state(self.gather_weights(self._dealer()))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        counters = _counters(next(iter(self.local_optimizer().state.values()), {}))
        writer_of = self._dealer()
        state: dict[int, dict[str, Any]] = {}
        for number, name in enumerate(self._trained() if counters else []):
            writer = writer_of(name)
            entry = {
                key: self.gather_to(writer, name, key) if value is None else _on_cpu(value)
                for key, value in counters.items()
            }
            if writer == self.global_rank:
                state[number] = entry
        numbers = iter(range(len(self._trained())))
        groups = [{"params": [next(numbers) for _ in names]} for names in self.policy.groups if names]
        return {"state": state, "param_groups": groups}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        checkpoint_files.write_part(checkpoint, Path(self.broadcast(filepath)), self.global_rank, self)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        return checkpoint_files.read(checkpoint_path)

    @torch.no_grad()
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        state = Checkpoint.of(checkpoint).optimizer_state
        for number, name in enumerate(self._trained() if state else []):
            counters = _counters(state[number])
            if number == 0:
                self.prepare_state(counters)
            for key in (key for key, value in counters.items() if value is None):
                self.scatter(name, state[number][key], key)

    def _trained(self) -> list[str]:
        return [name for names in self.policy.groups for name in names]

    @torch.no_grad()
    def gather_weights(self, receiver_of: Callable[[str], int]) -> dict[str, Tensor]:
        """Of the weights that a checkpoint holds, those that this rank receives."""
        torch.cuda.empty_cache()  # NCCL connects two ranks at their first exchange, and needs free memory for it
        weights = {name: buffer.cpu() for name, buffer in self.policy.buffers().items() if self.is_global_zero}
        for names in self.policy.aliases:
            if names[0] not in self.policy.unsaved:
                whole = self.gather_to(receiver_of(names[0]), names[0])
                if whole is not None:
                    weights |= dict.fromkeys(names, spill(whole))
        return weights

    def _dealer(self) -> Callable[[str], int]:
        """A function that gives each weight in turn to the rank that has the least to write so far."""
        loads = [(0, rank) for rank in range(self.world_size)]

        def writer_of(name: str) -> int:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + self.policy.shapes[name].numel(), rank))
            return rank

        return writer_of


def _on_cpu(counter: Any) -> Any:
    return counter.to("cpu", copy=True) if torch.is_tensor(counter) else counter


def _counters(state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state for one weight, with None for its moments. The rest is the same for every weight."""
    return {key: None if torch.is_tensor(value) and value.ndim else value for key, value in state.items()}


def fresh_state(counters: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """An optimizer's state for the weight `like`, with moments of zero."""
    return {key: torch.zeros_like(like) if value is None else copy.deepcopy(value) for key, value in counters.items()}
