"""DeepSpeed's ZeRO, on CUDA devices or on CPU ranks."""

import argparse
import contextlib
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import lightning as L
import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer

from lit_llm import terminal
from lit_llm.compat.deepspeed import link_moments, master_fragment, remove_gathering_hooks
from lit_llm.compat.lightning import run_closure
from lit_llm.errors import UserError, first_line, require
from lit_llm.extras import require_package
from lit_llm.model.layers import layers_of, move_buffers
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.strategies import zero_config
from lit_llm.strategies.backend import Result
from lit_llm.strategies.frozen_shards import shard_layers
from lit_llm.strategies.gathering import gather_shards
from lit_llm.strategies.sharded import Sharded, ShardedBackend, fresh_state
from lit_llm.trainer_settings import ShardingDegrees, TrainerSettings


class ZeROBackend(ShardedBackend):
    strategy: "ZeRO"

    def __init__(self, strategy: "ZeRO") -> None:
        super().__init__(strategy)
        self.name = f"zero{strategy.stage}"

    def check(self, settings: ModuleSettings, trainer_settings: TrainerSettings) -> None:
        require(not trainer_settings.clips_by_value, f"{self.name} clips by norm only")
        run = zero_config.RunFacts(
            precision=trainer_settings.precision,
            clip=trainer_settings.clip,
            optimizer=settings.optimizer,
            lr=settings.lr,
            width=settings.source.config.get_text_config().hidden_size,
        )
        self.strategy.complete_config(run, trainer_settings.device)

    def degrees(self, trainer_settings: TrainerSettings) -> ShardingDegrees:
        def parts(from_stage: int, offload: str) -> float:
            if self.strategy.stage < from_stage:
                return 1
            is_offloaded = self.strategy.offloads(offload) and trainer_settings.device != "cpu"
            return math.inf if is_offloaded else trainer_settings.ranks

        return ShardingDegrees(
            trainer_settings.ranks,
            weights=parts(3, "offload_param"),
            gradients=parts(2, "offload_optimizer"),
            optimizer=parts(1, "offload_optimizer"),
            gathers=self.strategy.stage == 3,
            masters=True,
        )

    def shard_frozen(self, frozen: Policy) -> None:
        if self.strategy.stage < 3:
            super().shard_frozen(frozen)
            return
        with self.strategy.creating_groups():
            mesh = init_device_mesh(self.device.type, (self.ranks,))
        shard_layers(frozen, mesh, self.device, self.strategy.offloads("offload_param"))

    def run_micro_batches(self, forward_backward: Callable[[], Result], count: int) -> Result:
        engine = self.strategy.deepspeed_engine
        engine.set_gradient_accumulation_boundary(False)
        for _ in range(count - 1):
            forward_backward()
            engine.step()  # off the boundary, this only counts the micro-batch
        engine.set_gradient_accumulation_boundary(True)
        return forward_backward()

    def call(self, work: Callable[[], Result]) -> Result:
        """Within the engine's forward pass, and with no autocast: in bf16 the engine's weights are bf16."""
        engine = self.strategy.deepspeed_engine
        engine.module.forward = work
        try:
            with torch.autocast(self.device.type, enabled=False):
                return engine()
        finally:
            del engine.module.forward

    def gradient_norm(self, optimizer: Optimizer) -> None:
        return None

    def applied_norm(self) -> float:
        engine = self.strategy.deepspeed_engine
        return math.inf if engine.optimizer.overflow else float(engine.get_global_grad_norm())


class ZeRO(Sharded):
    """Shards the optimizer's state (stage 1), the gradients too (2), or also the weights (3)."""

    def __init__(
        self,
        stage: Literal[1, 2, 3] | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        config: str | dict[str, Any] | None = None,
        timeout_minutes: float = 30,
    ) -> None:
        """Choose a stage, or bring a config.

        Args:
            stage: By default the config's, or 2.
            offload_optimizer: Keep the optimizer's state in CPU memory, and update the weights there.
            offload_parameters: In stage 3, keep the weights' shards there too.
            config: A DeepSpeed JSON file. Its `auto` values are filled in, and a conflict with the run is refused.
            timeout_minutes: How long a rank waits for the others.
        """
        require_package("deepspeed", "ZeRO")
        super().__init__(timeout_minutes)
        self._config_name = config if isinstance(config, str) else "the DeepSpeed config"
        self._has_own_config = bool(config)
        given = zero_config.read(config) if config else {}
        zero = dict(given.get("zero_optimization", {}))
        written = zero.get("stage", zero_config.AUTO)
        if written == 0:
            terminal.note(f"{self._config_name} has stage 0; stage {stage or 1} gives the same result in less memory")
            written = stage or 1
        self.stage = (stage or 2) if written == zero_config.AUTO else written
        require(stage in (None, self.stage), f"{self._config_name} has stage {written}, but the strategy's is {stage}")
        require(self.stage == 3 or not offload_parameters, "offload_parameters needs stage 3")
        for key, wanted in (("offload_optimizer", offload_optimizer), ("offload_param", offload_parameters)):
            if wanted:
                zero.setdefault(key, {"device": "cpu", "pin_memory": torch.cuda.is_available()})
        self._given: dict[str, Any] = given | {"zero_optimization": zero | {"stage": self.stage}}
        self.backend = ZeROBackend(self)
        self.deepspeed_engine: Any = None

    def setup_distributed(self) -> None:
        super().setup_distributed()
        places = {"RANK": self.global_rank, "LOCAL_RANK": self.local_rank, "WORLD_SIZE": self.world_size}
        os.environ.update({name: str(place) for name, place in places.items()})
        with self._starting():
            _import_deepspeed(self.root_device).init_distributed(self.process_group_backend)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """DeepSpeed takes LOCAL_RANK for its device's index, and prints to standard output, where our results go."""
        rank = self.local_rank
        os.environ["LOCAL_RANK"] = str(self.root_device.index if self.root_device.type == "cuda" else rank)
        try:
            with contextlib.redirect_stdout(sys.stderr), self.creating_groups():
                yield
        finally:
            os.environ["LOCAL_RANK"] = str(rank)

    def complete_config(self, run: zero_config.RunFacts, device: str) -> None:
        self.config = zero_config.completed(self._given, run, self._config_name)
        if not self._has_own_config:
            return
        # A forecast may be for a GPU that is not here.
        deepspeed = _import_deepspeed(torch.device(device if torch.cuda.is_available() else "cpu"))
        try:
            deepspeed.runtime.zero.config.get_zero_config(self.config)
        except (ValueError, AssertionError) as error:
            raise UserError(f"DeepSpeed refuses {self._config_name}: {_gist(error)}") from error

    def offloads(self, key: str) -> bool:
        return "none" not in self._given["zero_optimization"].get(key, {}).get("device", "none")

    def shard(self, trainer: L.Trainer) -> None:
        import deepspeed

        module = trainer.lightning_module
        is_fitting = trainer.state.fn == "fit"
        if self.deepspeed_engine is not None and self.deepspeed_engine.module is module and not is_fitting:
            self.model = self.deepspeed_engine
            return
        if self.deepspeed_engine is not None:
            self.deepspeed_engine.destroy()
        self._weights_by_name: dict[str, Any] = dict(self.policy.model.named_parameters(remove_duplicate=False))
        unrounded = self._place_weights()
        optimizer = module.configure_optimizers() if is_fitting else None
        require(isinstance(optimizer, Optimizer | None), self.backend.own_optimizer_problem())
        config = self.config
        if not is_fitting and self.stage < 3:  # these stages shard nothing that scoring needs
            config = config | {"zero_optimization": {"stage": 0}, "data_types": {}}
        arguments = argparse.Namespace(device_rank=self.root_device.index or 0)
        try:
            with self._starting():
                self.deepspeed_engine, *_ = deepspeed.initialize(arguments, module, optimizer, config=config)
        except (ValueError, AssertionError) as error:
            raise UserError(f"DeepSpeed refuses {self._config_name}: {_gist(error)}") from error
        self.model = self.deepspeed_engine
        if self.stage == 3:
            self._keep_head_whole()
        if is_fitting:
            self.optimizers = [self.deepspeed_engine.optimizer]
            for name, whole in unrounded.items():
                self._scatter_to_optimizer(name, whole, None)

    def _place_weights(self) -> dict[str, Tensor]:
        """Gives, on the CPU, the trained weights that bf16 rounds. DeepSpeed's masters would start rounded."""
        import deepspeed

        model = self.policy.model
        dtype = torch.bfloat16 if self.config["bf16"]["enabled"] else torch.float32
        fresh = {name: self._weights_by_name[name] for name in self._trained()}
        unrounded = {name: one.data for name, one in fresh.items() if one.itemsize > dtype.itemsize}
        move_buffers(model, self.root_device)
        if self.stage == 3:  # an adapter of stacked experts reads their weights before it calls them
            deepspeed.utils.set_z3_leaf_modules(model, [ParamWrapper], raise_if_not_found=False)
        for part in [*layers_of(model), model]:
            for weight in part.parameters():
                if not hasattr(weight, "ds_id"):
                    weight.data = weight.data.to(self.root_device, dtype)
            if self.stage == 3:
                remote = self.config["zero_optimization"].get("offload_param", {}).get("device")
                with self._starting():
                    deepspeed.zero.Init(part, config_dict_or_path=self.config, dtype=dtype, remote_device=remote)
        return unrounded

    def _keep_head_whole(self) -> None:
        """Scoring uses it outside its forward pass, in more chunks on some ranks than on others."""
        import deepspeed

        head = self.policy.model.get_output_embeddings()
        for weight in head.parameters():
            deepspeed.zero.register_external_parameter(self.lightning_module, weight)
        for part in list(head.modules())[1:]:  # an adapter's
            remove_gathering_hooks(part)

    # A step.

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module = self.deepspeed_engine.module
        self.deepspeed_engine.backward(self.precision_plugin.pre_backward(closure_loss, module))
        return self.precision_plugin.post_backward(closure_loss, module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        loss = run_closure(self, optimizer, closure)
        self.deepspeed_engine.step()
        return loss

    def training_step(self, *args: Any) -> Any:
        return self.backend.call(lambda: self.deepspeed_engine.module.training_step(*args))

    def validation_step(self, *args: Any) -> Any:
        return self.backend.call(lambda: self.deepspeed_engine.module.validation_step(*args))

    test_step = validation_step

    # Checkpoints.

    def gather(self, name: str, moment: str | None = None) -> Tensor:
        import deepspeed

        weight = self._weights_by_name[name]
        if moment is not None:
            return deepspeed.utils.safe_get_full_optimizer_state(weight, moment)
        if self._is_optimized(weight):
            return deepspeed.utils.safe_get_full_fp32_param(weight)
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().to(self.policy.dtype_of(weight), copy=True)

    def gather_to(self, receiver: int, name: str, moment: str | None = None) -> Tensor | None:
        weight = self._weights_by_name[name]
        if not self._is_optimized(weight):  # stage 3 can only all-gather such a weight, and the others have it whole
            return super().gather_to(receiver, name, moment)
        shape = self.policy.shapes[name]
        shard, start = self._optimizer_shard(weight, moment)
        flat = gather_shards(shard.to(self.root_device), [start], [shape.numel()], receiver)
        return None if flat is None else flat.view(shape)

    def _optimizer_shard(self, weight: Any, moment: str | None) -> tuple[Tensor, int]:
        """This rank's slice of a flattened master weight or moment, and the index at which the slice starts."""
        if self.stage == 3:
            padded = self.deepspeed_engine.optimizer.get_local_fp32_param(weight, moment)
            start = min(self.global_rank * len(padded), weight.ds_numel)
            return padded.detach()[: weight.ds_numel - start].float(), start
        fragment = master_fragment(weight)
        if fragment is None:
            return torch.empty(0, dtype=torch.float32), 0
        return fragment.get_hp_fragment(moment).detach().float(), int(fragment.lp_fragment_address.start)

    def scatter(self, name: str, whole: Tensor, moment: str | None = None) -> None:
        import deepspeed

        weight = self._weights_by_name[name]
        if moment is None:
            with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
                weight.data.copy_(whole)
        if self._is_optimized(weight):
            self._scatter_to_optimizer(name, whole, moment)

    def _scatter_to_optimizer(self, name: str, whole: Tensor, moment: str | None) -> None:
        weight = self._weights_by_name[name]
        if self.stage < 3:
            weight.set_full_hp_param(whole, moment)
            return
        # DeepSpeed's own setter for whole tensors overlooks the padding of the last shard.
        size = weight.ds_tensor.numel()
        local = whole.flatten()[self.global_rank * size :][:size]
        self.deepspeed_engine.optimizer.set_local_hp_param(F.pad(local, (0, size - len(local))), weight, moment)

    def _is_optimized(self, weight: nn.Parameter) -> bool:
        return weight.requires_grad and self.deepspeed_engine.basic_optimizer is not None

    def local_optimizer(self) -> Optimizer:
        if self.stage < 3:
            link_moments(self.deepspeed_engine.optimizer)
        return self.deepspeed_engine.basic_optimizer

    def prepare_state(self, counters: dict[str, Any]) -> None:
        zero = self.deepspeed_engine.optimizer
        for flat in zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups:
            state = fresh_state(counters, flat)
            zero.optimizer.state[flat] = {
                key: value.to(flat.device) if torch.is_tensor(value) else value for key, value in state.items()
            }
        if self.stage < 3:
            link_moments(self.deepspeed_engine.optimizer)


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated")  # its calls, and not the user's
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU it would first compile, for a minute and with g++, a way to reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _gist(error: Exception) -> str:
    """pydantic's first line only counts the errors."""
    if not hasattr(error, "errors"):
        return first_line(error)
    return " ".join(line.strip() for line in str(error).splitlines()[1:3])
