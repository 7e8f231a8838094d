"""One strategy for data, tensor, expert, context and pipeline parallelism together."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lit_llm.batch import Batch
from lit_llm.compat.distributed import flattened
from lit_llm.errors import require
from lit_llm.model.forward import Forward
from lit_llm.model.layers import layers_of
from lit_llm.module_settings import ModuleSettings
from lit_llm.strategies.backend import Result
from lit_llm.strategies.fsdp import FSDP, FSDPBackend
from lit_llm.strategies.gathering import gather_shards
from lit_llm.strategies.parallel import experts, structure, tensor, vocabulary
from lit_llm.strategies.parallel.forward import ParallelForward, ProcessGroups
from lit_llm.strategies.parallel.pipeline import Stage
from lit_llm.strategies.parallel.sizes import Sizes
from lit_llm.trainer_settings import ShardingDegrees, TrainerSettings
from lit_llm.tuning.base import Full, tuned


class ParallelBackend(FSDPBackend):
    name = "model parallel"
    shards_quantized = False
    has_whole_logits = False
    supports_compile = False
    can_skip_steps_on_device = False
    strategy: "ModelParallel"

    @property
    def data_rank(self) -> int:
        return self.strategy.groups.mesh["data"].get_local_rank()

    @property
    def data_ranks(self) -> int:
        return self.strategy.world_size // self.strategy.sizes.model_ranks

    @property
    def averaging_ranks(self) -> int:
        return self.strategy.shard_mesh().size()

    @property
    def pipeline_stages(self) -> int:
        return self.strategy.sizes.pipeline

    def check(self, settings: ModuleSettings, trainer_settings: TrainerSettings) -> None:
        sizes = self.strategy.sizes
        sizes.require_fit(settings.source.config, trainer_settings.ranks)
        method = settings.tuning.needs_whole_weights
        require(method is None or sizes.tensor * sizes.expert == 1, f"{method} needs whole weights; use fsdp")
        model, _ = tuned(settings.source.meta_model(), Full(), [])
        reason = structure.obstacle(model, sizes)
        require(reason is None, f"{type(model).__name__} cannot be divided in this way: {reason}; use fsdp")

    def degrees(self, trainer_settings: TrainerSettings) -> ShardingDegrees:
        sizes = self.strategy.sizes
        return replace(
            super().degrees(trainer_settings),
            data=trainer_settings.ranks // sizes.model_ranks,
            context=sizes.context,
            tensor=sizes.tensor,
            expert=sizes.expert,
            stages=sizes.pipeline,
        )

    def adapt(self, forward: Forward) -> Forward:
        problem = f"model parallelism needs the fast path, and this model cannot take it: {forward.reason}"
        require(forward.supports_trees, problem)
        self.strategy.forward = ParallelForward(**vars(forward), groups=self.strategy.groups)
        return self.strategy.forward

    def all_reduce(self, values: Tensor) -> Tensor:
        return self.strategy.reduce(values, self.strategy.groups.mesh["data"].get_group(), "sum")

    def run_micro_batches(self, forward_backward: Callable[[], Result], count: int) -> Result:
        """A pipeline's schedule takes all micro-batches in one call."""
        return super().run_micro_batches(forward_backward, 1 if self.strategy.groups.stage else count)

    def next_loss(self, waiting: deque[Batch], loss: Callable[[Batch], Tensor]) -> Tensor:
        stage = self.strategy.groups.stage
        if stage is None:
            return super().next_loss(waiting, loss)
        self.strategy.forward.run_pipeline(stage, list(waiting), loss)
        return torch.zeros((), device=self.device, requires_grad=True)  # the schedule has gone backward already

    def from_last_stage(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        stage = self.strategy.groups.stage
        if stage is None:
            return values
        on_cpu = [{name: value.cpu() for name, value in values.items()}]
        dist.broadcast_object_list(on_cpu, group=stage.group, group_src=stage.group.size() - 1)
        return {name: value.to(self.device) for name, value in on_cpu[0].items()}


class ModelParallel(FSDP):
    """The model is divided by pipeline, tensor and expert. FSDP then shards each piece over data and context."""

    forward: ParallelForward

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
            context: Divides each micro-batch's tokens.
            pipeline: Divides the layers into stages.
            cpu_offload: Keep the shards and the optimizer in CPU memory.
            reshard_after_forward: If false, layers stay whole until their backward pass: less traffic, more memory.
            timeout_minutes: How long a rank waits for the others.
        """
        super().__init__(None, cpu_offload, reshard_after_forward, timeout_minutes)
        self.sizes = Sizes(data, tensor, expert, context, pipeline)
        self.backend = ParallelBackend(self)

    # Where this rank is. Tensor parallelism talks most, so its ranks are neighbours.

    @cached_property
    def groups(self) -> ProcessGroups:
        sizes = self.sizes
        shape = sizes.pipeline, self.backend.data_ranks, sizes.context, sizes.expert, sizes.tensor
        names = "pipeline", "data", "context", "expert", "tensor"
        with self.creating_groups():
            mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
            flattened(mesh["data", "context"], "shard")
            flattened(mesh["expert", "tensor"], "experts")
        return ProcessGroups(mesh)

    def shard_mesh(self) -> DeviceMesh:
        return flattened(self.groups.mesh["data", "context"], "shard")

    def _expert_mesh(self) -> DeviceMesh:
        return flattened(self.groups.mesh["expert", "tensor"], "experts")

    # Dividing the model.

    def _shard_model(self) -> None:
        model = self.policy.model
        group = self.groups.mesh["pipeline"].get_group()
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
            if self.forward.routers:
                self.forward.routers.keep(model)
        super()._shard_model()
        del self._names
        # A stage goes backward for one micro-batch while later ones are under way, and those still need the embeddings.
        model.set_reshard_after_backward(self.groups.stage is None, recurse=False)

    def _divide(self, part: nn.Module) -> None:
        mesh = self.groups.mesh["tensor"]
        model = self.policy.model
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

    def hand_over_gradients(self) -> None:
        """Once a step, and not after each micro-batch, where what has accumulated would be counted again."""
        self.policy.model.reshard()
        super().hand_over_gradients()
        for name, shard in self.local_shards.items():
            on_all_stages = self.groups.mesh["pipeline"] if self.groups.stage and name not in self._stage_of else None
            ranks = self._partial.get(name) or on_all_stages
            if ranks and shard.grad is not None:
                gradient = shard.grad.to(self.root_device)
                dist.all_reduce(gradient, group=ranks.get_group())
                shard.grad.copy_(gradient)

    def replicas(self, name: str) -> int:
        return super().replicas(name) // (self.sizes.pipeline if name in self._stage_of else 1)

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
