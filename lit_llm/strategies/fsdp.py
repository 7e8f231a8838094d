"""Fully sharded data parallelism, by FSDP2."""

import math
from collections.abc import Callable, Container
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer

from lit_llm.compat.distributed import record_trainable, shard_offset
from lit_llm.errors import require
from lit_llm.model.layers import layers_of, move_buffers
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.strategies.backend import Result
from lit_llm.strategies.frozen_shards import shard_layers
from lit_llm.strategies.gathering import gather_shards
from lit_llm.strategies.quantized_shards import hand_bytes_to_fsdp
from lit_llm.strategies.sharded import Sharded, ShardedBackend, fresh_state
from lit_llm.trainer_settings import ShardingDegrees, TrainerSettings


class FSDPBackend(ShardedBackend):
    name = "fsdp"
    shards_quantized = True
    supports_compile = True
    can_skip_steps_on_device = True
    strategy: "FSDP"

    def check(self, settings: ModuleSettings, trainer_settings: TrainerSettings) -> None:
        ranks = trainer_settings.ranks
        size = self.strategy.shard_size
        divisors = [number for number in range(1, ranks + 1) if ranks % number == 0]
        require(size in (None, *divisors), f"shard_size {size} does not divide {ranks} ranks; these do: {divisors}")

    def degrees(self, trainer_settings: TrainerSettings) -> ShardingDegrees:
        is_offloaded = self.strategy.cpu_offload and trainer_settings.device != "cpu"
        parts = math.inf if is_offloaded else self.strategy.shard_size or trainer_settings.ranks
        return ShardingDegrees(trainer_settings.ranks, weights=parts, gradients=parts, optimizer=parts, gathers=True)

    def shard_frozen(self, frozen: Policy) -> None:
        shard_layers(frozen, self.strategy.shard_mesh(), self.device, self.strategy.cpu_offload)

    def trained_weights(self, policy: Policy, names: list[str]) -> list[Any]:
        shards = self.strategy.local_shards
        return [shards[name] for name in names if name in shards]

    def run_micro_batches(self, forward_backward: Callable[[], Result], count: int) -> Result:
        """Each micro-batch reduces its gradients, or every rank would hold them whole."""
        result = super().run_micro_batches(forward_backward, count)
        self.strategy.hand_over_gradients()
        return result

    def gradient_norm(self, optimizer: Optimizer) -> Tensor:
        gradients = {name: shard.grad for name, shard in self.strategy.local_shards.items() if shard.grad is not None}
        squares = [one.float().norm().square() / self.strategy.replicas(name) for name, one in gradients.items()]
        total = torch.stack(squares).sum().to(self.device)
        dist.all_reduce(total)
        return total.sqrt()


class FSDP(Sharded):
    """Weights, gradients and optimizer state are all sharded. A layer is whole only while it computes."""

    def __init__(
        self,
        shard_size: int | None = None,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        timeout_minutes: float = 30,
    ) -> None:
        """Shard each layer over the ranks.

        Args:
            shard_size: Hybrid sharding: shard within groups of so many ranks, such as a node's, and replicate across.
            cpu_offload: Keep the shards and the optimizer in CPU memory.
            reshard_after_forward: If false, layers stay whole until their backward pass: less traffic, more memory.
            timeout_minutes: How long a rank waits for the others.
        """
        super().__init__(timeout_minutes)
        require(shard_size is None or shard_size > 0, f"FSDP's shard_size must be at least 1, not {shard_size}")
        self.backend = FSDPBackend(self)
        self.shard_size = shard_size
        self.cpu_offload = cpu_offload
        self.reshard_after_forward = reshard_after_forward
        self._sharded: Policy | None = None

    def shard(self, trainer: L.Trainer) -> None:
        if self._sharded is not self.policy:
            require(not isinstance(self.policy.model, FSDPModule), "the module is sharded by another Trainer already")
            self._shard_model()
            self._sharded = self.policy
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)

    def shard_mesh(self) -> DeviceMesh:
        size = self.shard_size or self.world_size
        with self.creating_groups():
            if size == self.world_size:
                return init_device_mesh(self.root_device.type, (size,))
            shape = self.world_size // size, size
            return init_device_mesh(self.root_device.type, shape, mesh_dim_names=("replicate", "shard"))

    def _divide(self, part: nn.Module) -> None:
        """Lets other kinds of parallelism cut a layer up first, and last of all the rest of the model."""

    def _shard_model(self) -> None:
        model = self.policy.model
        device = self.root_device
        options: dict[str, Any] = {"mesh": self.shard_mesh()}
        if self.precision_plugin.precision == "bf16-mixed":
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        if self.cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        move_buffers(model, device)
        quantized: set[nn.Parameter] = set()
        for layer in (layer for layer in layers_of(model) if any(True for _ in layer.parameters())):
            self.policy.active.quantize(layer, device, self.policy.settle)
            self._settle(layer)
            in_layer = hand_bytes_to_fsdp(layer)
            self._divide(layer)
            fully_shard(layer, reshard_after_forward=self.reshard_after_forward, ignored_params=in_layer, **options)
            quantized |= in_layer
        self._settle(model, done=quantized)
        self._divide(model)
        # The head is used after the model's forward pass, so what no layer holds stays whole until the backward.
        fully_shard(model, reshard_after_forward=False, ignored_params=quantized, **options)
        self.policy.release()
        register_fsdp_forward_method(model, "generate")
        record_trainable(model)
        # The optimizer gets each shard as a plain tensor, which every fused kernel takes, on any mesh.
        self._weights_by_name: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
        trained = [name for name in self._trained() if name in self._weights_by_name]
        self.local_shards = {name: nn.Parameter(self._local(name)) for name in trained}

    def _settle(self, part: nn.Module, done: Container[nn.Parameter] = frozenset()) -> None:
        for weight in part.parameters():
            if not isinstance(weight, DTensor) and weight not in done:
                self.policy.settle(weight, self.root_device)

    def _local(self, name: str) -> Tensor:
        return self._weights_by_name[name].detach().to_local()

    def hand_over_gradients(self) -> None:
        """Move the gradients from FSDP's tensors to the plain ones that the optimizer has."""
        for name, shard in self.local_shards.items():
            weight = self._weights_by_name[name]
            shard.data = self._local(name)
            shard.grad = torch.zeros_like(shard) if weight.grad is None else weight.grad.to_local()
            weight.grad = None

    def replicas(self, name: str) -> int:
        """How many ranks have the same shard of a weight as this one."""
        weight = self._weights_by_name[name]
        sharded_axes = [axis for axis, one in enumerate(weight.placements) if not isinstance(one, Replicate)]
        return self.world_size // math.prod(map(weight.device_mesh.size, sharded_axes))

    def gather(self, name: str, moment: str | None = None) -> Tensor:
        weight = self._weights_by_name[name]
        local = self._part(name, moment).to(self.root_device)
        layout = weight.device_mesh, weight.placements
        return DTensor.from_local(local, *layout, shape=weight.shape, stride=weight.stride()).full_tensor()

    def gather_to(self, receiver: int, name: str, moment: str | None = None) -> Tensor | None:
        weight = self._weights_by_name[name]
        return gather_shards(
            self._part(name, moment).to(self.root_device), shard_offset(weight), weight.shape, receiver
        )

    def scatter(self, name: str, whole: Tensor, moment: str | None = None) -> None:
        self.policy.model.reshard()  # or the weights that stayed whole after a validation would go stale
        weight = self._weights_by_name[name]
        layout = weight.device_mesh, weight.placements
        self._part(name, moment).copy_(distribute_tensor(whole, *layout, src_data_rank=None).to_local())

    def _part(self, name: str, moment: str | None) -> Tensor:
        return self._local(name) if moment is None else self.optimizers[0].state[self.local_shards[name]][moment]

    def local_optimizer(self) -> Optimizer:
        return self.optimizers[0]

    def prepare_state(self, counters: dict[str, Any]) -> None:
        optimizer = self.optimizers[0]
        shards = [shard for group in optimizer.param_groups for shard in group["params"]]
        state = {number: fresh_state(counters, shard) for number, shard in enumerate(shards)}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
