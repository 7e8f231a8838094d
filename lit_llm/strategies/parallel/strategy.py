"""One strategy for data, tensor, expert, context and pipeline parallelism together."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lit_llm.batch import Batch
from lit_llm.errors import require
from lit_llm.model.forward import Forward
from lit_llm.model.layers import layers_of
from lit_llm.strategies.backend import Result
from lit_llm.strategies.fsdp import FSDP
from lit_llm.strategies.gathering import gather_shards
from lit_llm.strategies.parallel import experts, tensor, vocabulary
from lit_llm.strategies.parallel.forward import ParallelForward, ProcessGroups
from lit_llm.strategies.parallel.pipeline import Stage
from lit_llm.strategies.parallel.sizes import Sizes
from lit_llm.trainer_settings import ShardingDegrees, TrainerSettings


class ModelParallel(FSDP):
    """The model is divided by pipeline, tensor and expert. FSDP then shards each piece over data and context."""

    name = "model parallel"

    def __init__(
        self,
        data: int | None = None,
        tensor: int = 1,
        expert: int = 1,
        context: int = 1,
        pipeline: int = 1,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        timeout_minutes: float = 30,
    ) -> None:
        """Give each kind its size. Their product is the number of devices.

        Args:
            data: Groups of ranks that get different examples. By default, as many as the devices allow.
            tensor: Divides each product by heads or columns, the vocabulary by token, and the experts too.
            expert: Divides the experts further.
            context: Divides each pass's tokens.
            pipeline: Divides the layers into stages.
            cpu_offload: Keep the shards and the optimizer in host memory.
            reshard_after_forward: If false, layers stay whole until their backward pass: less traffic, more memory.
            timeout_minutes: How long a rank waits for the others.
        """
        super().__init__(None, cpu_offload, reshard_after_forward, timeout_minutes)
        self.sizes = Sizes(data, tensor, expert, context, pipeline)
        self.pipeline_stages = pipeline

    def check(self, module: Any, trainer_settings: TrainerSettings) -> None:
        self.sizes.require_fit(module.source.config, trainer_settings.ranks)
        is_divided = self.sizes.tensor * self.sizes.expert > 1
        require(not (is_divided and getattr(module.tuning, "use_dora", False)), "DoRA needs whole weights; use fsdp")
        if self.sizes.expert > 1:
            is_grouped = any(map(experts.is_divisible, module.source.meta_model().modules()))
            require(is_grouped, f"the experts of {module.source.name} have no grouped products to divide; use fsdp")

    def degrees(self, trainer_settings: TrainerSettings) -> ShardingDegrees:
        sizes, whole = self.sizes, super().degrees(trainer_settings)
        groups: dict[str, Any] = {
            "context": sizes.context,
            "tensor": sizes.tensor,
            "expert": sizes.expert,
            "stages": sizes.pipeline,
        }
        return replace(whole, data=trainer_settings.ranks // sizes.team, **groups)

    # Where this rank is. Tensor parallelism talks most, so its ranks are neighbours.

    @cached_property
    def groups(self) -> ProcessGroups:
        sizes = self.sizes
        shape = sizes.pipeline, self.data_ranks, sizes.context, sizes.expert, sizes.tensor
        names = "pipeline", "data", "context", "expert", "tensor"
        with self.creating_groups():
            mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
            # A flattened mesh creates its process group the first time, and is looked up from then on.
            mesh["data", "context"]._flatten("shard")
            mesh["expert", "tensor"]._flatten("experts")
        return ProcessGroups(mesh)

    @property
    def data_rank(self) -> int:
        return self.groups.mesh["data"].get_local_rank()

    @property
    def data_ranks(self) -> int:
        return self.world_size // self.sizes.team

    @property
    def averaging_ranks(self) -> int:
        return self._mesh().size()

    def summed(self, values: Tensor) -> Tensor:
        return self.reduce(values, self.groups.mesh["data"].get_group(), "sum")

    def _mesh(self) -> DeviceMesh:
        return self.groups.mesh["data", "context"]._flatten("shard")

    def _expert_mesh(self) -> DeviceMesh:
        return self.groups.mesh["expert", "tensor"]._flatten("experts")

    # Dividing the model.

    def adapt(self, forward: Forward) -> Forward:
        require(
            forward.supports_trees,
            f"model parallelism needs the fast path, and this model cannot take it: {forward.reason}",
        )
        self._route = ParallelForward(**vars(forward), groups=self.groups)
        return self._route

    def _shard_model(self) -> None:
        model, group = self.policy.model, self.groups.mesh["pipeline"].get_group()
        self._dtypes = {name: self.policy.dtype_of(weight) for name, weight in model.named_parameters()}
        self._names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        self._partial: dict[str, DeviceMesh] = {}  # weights whose gradients must be added up, and over which ranks
        self._stage_of: dict[str, int] = {}
        if group.size() > 1:
            names = {weight: name for name, weight in model.named_parameters()}
            layers = [[names[weight] for weight in layer.parameters()] for layer in layers_of(model)]
            self.groups.stage = Stage(model, group)
            self._stage_of = {
                name: stage for stage, own in zip(self.groups.stage.stages, layers, strict=True) for name in own
            }
            if self._route.routers:
                self._route.routers.keep(model)
        super()._shard_model()
        del self._names
        # A stage goes backward for one pass while later ones are under way, and those still need the embeddings.
        model.set_reshard_after_backward(self.groups.stage is None, recurse=False)

    def _divide(self, part: nn.Module) -> None:
        mesh, model = self.groups.mesh["tensor"], self.policy.model
        if part is model:
            self.groups.shards_vocabulary = mesh.size() > 1 and vocabulary.divide(model, mesh)
            return
        partial = []
        if mesh.size() > 1:
            partial += [
                (one, mesh) for one in tensor.divide(part, tensor.plan_of(model.config.get_text_config()), mesh)
            ]
        if self._expert_mesh().size() > 1:
            partial += [(one, self._expert_mesh()) for one in experts.divide(part, self._expert_mesh())]
        self._partial |= {self._names[weight]: ranks for weight, ranks in partial if weight in self._names}

    # A step.

    def run_passes(self, one_pass: Callable[[], Result], count: int) -> Result:
        return super().run_passes(one_pass, 1 if self.groups.stage else count)

    def next_pass(self, waiting: deque[Batch], loss: Callable[[Batch], Tensor]) -> Tensor:
        if self.groups.stage is None:
            return super().next_pass(waiting, loss)
        self._route.run_pipeline(self.groups.stage, list(waiting), loss)
        return torch.zeros((), device=self.root_device, requires_grad=True)  # the schedule has gone backward already

    def from_last_stage(self, sums: Result) -> Result:
        if self.groups.stage is None:
            return sums
        group = self.groups.stage.group
        on_host = [cast(Any, sums).map(Tensor.cpu)]
        dist.broadcast_object_list(on_host, group=group, group_src=group.size() - 1)
        return on_host[0].map(lambda value: value.to(self.root_device))

    def _hand_over_gradients(self) -> None:
        """Once a step, and not at each pass, where what has accumulated would be counted again."""
        self.policy.model.reshard()
        super()._hand_over_gradients()
        for name, shard in self._shards.items():
            on_all_stages = self.groups.mesh["pipeline"] if self.groups.stage and name not in self._stage_of else None
            if (ranks := self._partial.get(name) or on_all_stages) and shard.grad is not None:
                dist.all_reduce(gradient := shard.grad.to(self.root_device), group=ranks.get_group())
                shard.grad.copy_(gradient)

    def _copies(self, name: str) -> int:
        return super()._copies(name) // (self.sizes.pipeline if name in self._stage_of else 1)

    # Checkpoints.

    def gather(self, name: str, moment: str | None = None) -> Tensor:
        if name in self._weights_by_name:
            whole = super().gather(name, moment).contiguous()
        else:
            whole = torch.empty(self.policy.shapes[name], dtype=self._dtypes[name], device=self.root_device)
        if name in self._stage_of:
            dist.broadcast(whole, group=self.groups.mesh["pipeline"].get_group(), group_src=self._stage_of[name])
        return whole

    def gather_to(self, receiver: int, name: str, moment: str | None = None) -> Tensor | None:
        if name in self._weights_by_name:
            return super().gather_to(receiver, name, moment)
        # The weight is in another stage of the pipeline, so this rank's shard is empty.
        shape = self.policy.shapes[name]
        zeros = [0] * len(shape)
        shard = torch.empty(zeros, dtype=self._dtypes[name], device=self.root_device)
        return gather_shards(shard, zeros, shape, receiver)

    def scatter(self, name: str, whole: Tensor, moment: str | None = None) -> None:
        if name in self._weights_by_name:
            super().scatter(name, whole, moment)
